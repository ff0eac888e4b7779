"""Recurrent and convolutional layers on the tree, against Transformers' own forward."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from burnish.data.tree import Tree
from burnish.model.recurrent.mixer import mixing_by
from burnish.model.recurrent.recurrence import Recurrence
from burnish.objectives.terms import Outputs

from support import tiny
from support.families import HYBRIDS, make_family, stock_network
from support.marks import needs_gcc

TIERS = [(name, tier) for name in HYBRIDS for tier in ("segments", "general")]
TIERS += [pytest.param(name, "kernels", marks=needs_gcc) for name in ("qwen3_5", "qwen3_next", "lfm2")]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return cache(lambda name: make_family(tmp_path_factory.mktemp(name), name))


def load(path, tier=None, **keys):
    model = tiny.load(path, **keys)
    if tier:
        kinds = {name: replace(kind, tier=tier) for name, kind in model.recurrence.kinds.items()}
        model.recurrence = Recurrence(kinds, model.network, model.hardware.device)
    for name, weight in model.network.named_parameters():
        remember(name, weight)
    return model


def remember(name, weight):
    """A random model forgets its state within a token or two, which would hide a wrong one."""
    if name.endswith("A_log"):
        weight.data = torch.linspace(-4, 0, len(weight))


def loss_and_gradients(network, logprobs):
    values = torch.cat(logprobs)
    (values * torch.linspace(-1, 2, len(values))).mean().backward()
    return values.detach(), tiny.gradients(network)


def on_the_tree(model, sequences):
    return loss_and_gradients(model.network, [result.logprobs for result in model.run(sequences, Outputs())])


def one_by_one(network, sequences):
    return loss_and_gradients(network, [tiny.logprobs_by_hand(network, sequence)[1] for sequence in sequences])


@cache
def stock(path):
    network = stock_network(path)
    for name, weight in network.named_parameters():
        remember(name, weight)
    return network


@cache
def own_results(path):
    return one_by_one(stock(path), tiny.branching_sequences(scale=2))


@pytest.mark.parametrize(("name", "tier"), TIERS)
def test_values_and_gradients_equal_the_models_own(family, name, tier):
    actual = on_the_tree(load(family(name), tier), tiny.branching_sequences(scale=2))
    assert_close(actual, own_results(family(name)), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", HYBRIDS)
def test_every_projection_sees_each_distinct_token_once(family, name):
    model, sequences, seen = tiny.load(family(name)), tiny.branching_sequences(), []
    for mixer in model.recurrence.mixers:
        for layer in mixer.module.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].shape[:-1].numel()))
    model.run(sequences, Outputs())
    distinct = {tuple(s.context[:stop]) for s in sequences for stop in range(1, len(s.context) + 1)}
    assert set(seen) == {len(distinct)}


@pytest.mark.parametrize(("name", "tier"), TIERS)
@torch.inference_mode()
def test_states_are_forked_stepped_and_continued(family, name, tier):
    with torch.inference_mode(False):
        model, network = load(family(name), tier), stock(family(name))
    rng = np.random.default_rng(0)
    texts = rng.integers(3, tiny.VOCABULARY, (3, 30)).astype(np.int32)
    texts[1, :12] = texts[0, :12]
    mixer = model.recurrence.mixers[0]
    calls = []
    hook = next(m for m in network.modules() if type(m) is type(mixer.module)).register_forward_hook(
        lambda _, arguments, keywords, output: calls.append(([*arguments, keywords.get("hidden_states")][0], output)),
        with_kwargs=True,
    )
    network(torch.from_numpy(texts).long(), use_cache=False)
    hook.remove()
    ((inputs, expected),) = calls

    def check(mixing, *spans):
        with mixing_by(mixing):
            actual = mixer.module(torch.cat([inputs[span] for span in spans])[None], cache=None)
        assert_close(actual[0], torch.cat([expected[span] for span in spans]), atol=2e-5, rtol=1e-4)

    def chains(*lengths):
        return Tree.build([np.full(length, index, np.int32) for index, length in enumerate(lengths)])

    pool = model.recurrence.states(2)
    check(pool.prefill(chains(14, 2), [None, None], {10: 1, 15: 0}), np.s_[0, :14], np.s_[2, :2])
    pool.grow(4)
    pool.copy([1], [3])
    for at in range(3):
        tokens = [np.s_[text, start + at, None] for text, start in ((0, 11), (2, 2), (1, 11))]
        check(pool.step(torch.tensor([3, 0, 1])), *tokens)
    # Slots 0 and 1 change places, and a text starts beside those that go on.
    spans = np.s_[1, 14:29], np.s_[0, :3], np.s_[2, 5:6]
    check(pool.prefill(chains(15, 3, 1), [1, None, 0], {14: 0, 18: 1}), *spans)
    check(pool.step(torch.tensor([0, 1, 3])), np.s_[1, 29:], np.s_[2, 6:7], np.s_[0, 14:15])
