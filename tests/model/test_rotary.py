"""Rotary scaling that depends on length, against a fresh stock model for each sequence."""

import pytest
import torch
from torch.testing import assert_close

from burnish.data.groups import TokenSequence
from burnish.objectives.terms import Outputs

from support import tiny
from support.families import make_family, stock_network

IDS = list(range(40, 70))


@pytest.mark.parametrize("forward", ["auto", "plain"])
@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_each_sequence_gets_the_frequencies_of_its_own_length(tmp_path, kind, forward):
    path = make_family(tmp_path, kind)
    model = tiny.load(path, forward=forward, max_length=64)
    assert bool(model.backend) == (forward == "auto")
    sequences = [TokenSequence.from_parts(IDS[:8], IDS[8:length]) for length in (30, 25, 20, 21, 19, 25, 12)]
    results, expected = model.run(sequences, Outputs()), {}
    for sequence, result in zip(sequences, results, strict=True):
        network = stock_network(path)
        logprobs = tiny.logprobs_by_hand(network, sequence)[1]
        assert_close(result.logprobs, logprobs, atol=1e-5, rtol=1e-5)
        logprobs.mean().backward()
        expected = {name: grad + expected.get(name, 0) for name, grad in tiny.gradients(network).items()}
    assert (results[3].logprobs[:12] - results[2].logprobs).abs().max() > 1e-3  # the 21st token changes them all
    torch.stack([result.logprobs.mean() for result in results]).sum().backward()
    assert_close(tiny.gradients(model.network), expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("kind", "tokens"), [("longrope", 19 + 29), ("dynamic", 19 + 24 + 29)])
def test_sequences_with_the_same_frequencies_share(tmp_path, kind, tokens):
    model = tiny.load(make_family(tmp_path, kind), max_length=64)
    sequences = [TokenSequence.from_parts(IDS[:8], IDS[8:length]) for length in (30, 25, 25, 20, 12)]
    assert model.cost(sequences, Outputs()) == len(model.tree_of(sequences, Outputs())) == tokens


def test_a_run_that_stays_below_the_limit_is_an_ordinary_one(tmp_path):
    assert tiny.load(make_family(tmp_path, "longrope"), longest=20).rotary is None
