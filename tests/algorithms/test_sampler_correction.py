"""Importance weights for a sampler whose log-probs are not the trainer's."""

import math

import pytest
import torch
from pytest import approx

from burnish import InputError
from burnish.config.loading import load_config
from burnish.config.online import Rl
from burnish.data.groups import TokenSequence
from burnish.objectives.policy import policy_gradient
from burnish.objectives.terms import TokenResults

from support import tiny
from support.jobs import backward, batch_of, loaded, sequences_of

RATIOS = [[0.25, 3.0], [1.5, 1.5, 1.0]]


@pytest.mark.parametrize(
    ("settings", "weights", "capped"),
    [
        ({}, [0.25, 2, 1.5, 1.5, 1], 1),
        ({"importance_floor": 0.5}, [0.5, 2, 1.5, 1.5, 1], 2),
        ({"importance_floor": 0.5, "importance_cap": 5, "importance_mask": True}, [0, 3, 1.5, 1.5, 1], 1),
        ({"importance": "sequence"}, [0.75, 0.75, 2, 2, 2], 3),
        ({"importance": "sequence", "importance_mask": True}, [0.75, 0.75, 0, 0, 0], 3),
    ],
)
def test_each_form_weighs_the_gradient(settings, weights, capped):
    logprobs, results = torch.full((5,), -2.0, requires_grad=True), []
    for ratios, part in zip(RATIOS, logprobs.split([2, 3]), strict=True):
        sequence = TokenSequence.from_parts([1], [5] * len(ratios))
        sequence.attached = {"advantages": torch.ones(len(ratios)), "sampler_logprobs": -2 - torch.tensor(ratios).log()}
        results.append(TokenResults(sequence, part, None, None))
    terms = policy_gradient(results, settings=Rl(**settings), max_new_tokens=3, sampler_differs=True)
    terms["policy_loss"].total.backward()
    assert (-logprobs.grad).tolist() == approx(weights)
    kl = sum(ratio - 1 - math.log(ratio) for ratios in RATIOS for ratio in ratios)
    found = [float(terms[name].total) for name in ("importance", "capped", "sampler_kl")]
    assert found == approx([sum(weights), capped, kl])


@pytest.mark.parametrize(
    ("changes", "applies"),
    [({}, False), ({"tf32": True}, True), ({"tf32": True, "rl.importance": "none"}, False)],
)
def test_it_is_on_by_default_where_the_sampler_differs(grpo, changes, applies):
    run = loaded(grpo | changes)
    batch = batch_of(run)
    backward(run, batch=batch)
    plain = tiny.gradients(run.policy.model.network)
    for sequence in sequences_of(batch):
        sequence.attached["sampler_logprobs"] += math.log(2)
    metrics = backward(run, batch=batch)
    expected = {name: gradient / (2 if applies else 1) for name, gradient in plain.items()}
    torch.testing.assert_close(tiny.gradients(run.policy.model.network), expected, rtol=1e-3, atol=1e-5)
    assert metrics.get("importance") == (approx(0.5, abs=1e-4) if applies else None)


def test_what_counts_as_a_sampler_that_differs(grpo, cli):
    for changes in ({"precision": "bf16"}, {"precision": "fp16"}, {"rollout.engine": "vllm"}):
        assert load_config(grpo | changes).sampler_differs
    assert "rl.importance changes nothing in this run" in cli("check", grpo, "rl.importance=sequence").err
    with pytest.raises(InputError, match="no weight to bound"):
        load_config(grpo | {"rl.importance": "none", "rl.importance_mask": True})
