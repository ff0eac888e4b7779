"""PPO's and the GRPO family's formulas, against worked examples and plain restatements."""

import math

import pytest
import torch
from pytest import approx
from torch.testing import assert_close

from burnish.config.online import Critic, Rl, Safety
from burnish.data.groups import TokenSequence
from burnish.engine.passes import MetricAccumulator
from burnish.objectives.advantages import gae, overlength, sums_to_go, whiten
from burnish.objectives.constraints import Multiplier, supported_targets
from burnish.objectives.policy import clipped_value_loss, policy_gradient, value_losses
from burnish.objectives.terms import TokenResults, count_units

tensor = torch.tensor


def result(logprobs=None, values=None, **attached):
    sequence = TokenSequence.from_parts([1], [5] * len(values if logprobs is None else logprobs))
    sequence.attached = {name: torch.as_tensor(value) for name, value in attached.items()}
    return TokenResults(sequence, logprobs, None, None, values=None if values is None else tensor(values)[:, None])


def reduce(terms, results):
    return MetricAccumulator(count_units([[own.sequence for own in results]])).add(terms)


@pytest.mark.parametrize(
    ("gamma", "lam", "advantages", "returns"),
    [
        (1.0, 0.95, [0.5953875, 0.43725, 0.555, 0.3], [0.8953875, 0.93725, 0.955, 1.0]),
        (0.9, 0.8, [0.2520544, 0.16952, 0.416, 0.3], [0.5520544, 0.66952, 0.816, 1.0]),
    ],
)
def test_gae(gamma, lam, advantages, returns):
    found = gae(tensor([-0.02, 0.01, -0.03, 1.0]), tensor([0.3, 0.5, 0.4, 0.7]), gamma, lam)
    assert_close(found, (tensor(advantages), tensor(returns)))


@pytest.mark.parametrize(("average", "expected"), [("sequence", 0.19140625), ("token", 0.194375)])
def test_the_clipped_value_loss(average, expected):
    results = [
        result(values=[0.9, 0.1, 0.55, 1.0], old_values=[0.5, 0.5, 0.5, 0.2], value_targets=[1.0, 0.8, 0.4, 0.0]),
        result(values=[-0.5, 0.3], old_values=[0.0, 0.2], value_targets=[-1.0, 0.6]),
    ]
    terms = value_losses(results, ["value"], Critic(clip=0.2), Rl(average=average), 4)
    assert float(reduce(terms, results)) == approx(expected)
    assert clipped_value_loss(tensor(0.9), tensor(0.5), tensor(1.0), None) == approx(0.005)


def test_whitening_covers_all_tokens_and_leaves_equal_ones_at_zero():
    assert torch.cat(whiten([tensor([1.0, 2.0]), tensor([6.0])])).tolist() == approx([x / 7**0.5 for x in (-2, -1, 3)])
    assert not torch.cat(whiten([tensor([0.35] * 7)])).any()


def test_the_length_penalty_reaches_its_full_weight_at_the_limit():
    assert [overlength(length, 20, 4) for length in (1, 16, 17, 20)] == [0, 0, 0.25, 1]
    assert sums_to_go(tensor([1.0, 2.0, 4.0])).tolist() == [7, 6, 4]


OLD, ADVANTAGES = [[-1.0, -1.0, -1.0], [-1.5, -0.9], [-0.4]], [1.0, -2.0, 0.5]


def loss_and_gradient(loss):
    logprobs = [tensor(own, requires_grad=True) for own in ([-0.2, -1.5, -0.5], [-1.4, -0.95], [-0.5])]
    value = loss(logprobs)
    return value, torch.autograd.grad(value, logprobs)


def ours(**settings):
    def loss(logprobs):
        rows = zip(logprobs, OLD, ADVANTAGES, strict=True)
        results = [result(own, old_logprobs=old, advantages=[a] * len(old)) for own, old, a in rows]
        return reduce(policy_gradient(results, settings=Rl(**settings), max_new_tokens=4), results)

    return loss_and_gradient(loss)


def test_gspo():
    def textbook(logprobs):
        ratios = [(own - tensor(old)).mean().exp() for own, old in zip(logprobs, OLD, strict=True)]
        return -sum(torch.min(s * a, s.clamp(0.95, 1.1) * a) for s, a in zip(ratios, ADVANTAGES, strict=True)) / 3

    expected = loss_and_gradient(textbook)
    assert [bool(grad.any()) for grad in expected[1]] == [False, True, True]
    assert_close(ours(ratio="sequence", average="sequence", clip=0.05, clip_high=0.1), expected)


def test_cispo_keeps_the_gradient_of_capped_tokens():
    def textbook(logprobs):
        rows = zip(logprobs, OLD, ADVANTAGES, strict=True)
        return -sum(((own.detach() - tensor(old)).exp().clamp(max=1.3) * a * own).sum() for own, old, a in rows) / 6

    found = ours(loss="cispo", clip_high=0.3)
    assert_close(found, loss_and_gradient(textbook))
    assert found[1][0][0] == approx(-1.3 / 6)


def test_the_multiplier_follows_the_mean_of_its_window():
    settings = Safety(cost="number", threshold=0.5, lr=0.1, window=3, delay=1, max_multiplier=3)
    multiplier = Multiplier(math.log(2))
    multiplier.update([9.0, 1.0], settings)
    assert multiplier.value == approx(2)
    multiplier.update([2.0, 3.0], settings)
    assert multiplier.value == approx(2 * math.exp(0.1 * 2 * (2 - 0.5)))
    multiplier.update([50.0], settings)
    assert multiplier.value == approx(3)
    assert multiplier.mix(tensor(2.0), tensor(1.0)) == approx((2 - 3) / 4)
    multiplier.update([-1e6], settings)
    assert multiplier.value == approx(3 / math.e)


def test_bspo_lowers_the_state_after_an_unsupported_token():
    unsupported = tensor([False, True, False, True])
    assert supported_targets(tensor([1.0, 2, 3, 4]), unsupported, -15).tolist() == [1, 2, -15, 4]
