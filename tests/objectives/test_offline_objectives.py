"""Each offline loss against values that were worked out apart from this code."""

import math
from functools import partial

import pytest
import torch
from pytest import approx

from burnish.algorithms.dpo import dpo
from burnish.algorithms.rrhf import rrhf
from burnish.algorithms.stable_alignment import stable_alignment
from burnish.config.methods import Dpo, RewardModel, Rrhf, StableAlignment
from burnish.engine.passes import MetricAccumulator
from burnish.objectives.scoring import Normalizer, bradley_terry
from burnish.objectives.supervised import cross_entropy
from burnish.objectives.terms import count_units

from support.token_results import ranked, result


def measure(objective, *groups):
    counts = count_units(([one.sequence for one in group] for group in groups), ranked=True)
    totals = MetricAccumulator(counts, counts)
    loss = sum(totals.add(objective(group)) for group in groups)
    assert float(loss) == approx(totals.metrics()["loss"], abs=1e-6)
    return totals.metrics()


def log_sigmoid(value):
    return -math.log1p(math.exp(-value))


def test_the_token_mean_is_over_the_step_and_each_source_has_its_own():
    metrics = measure(cross_entropy, [result([-4.0], source="a")], [result([-1.0] * 9, source="b")])
    assert metrics == approx({"loss": 1.3, "loss/a": 4, "loss/b": 1})


def scorer(lm_coef=0.0, **settings):
    return partial(bradley_terry, settings=RewardModel(regularization=0.001, **settings), lm_coef=lm_coef)


def test_sequence_wise():
    pairs = [ranked([result(scores=[9.0, end]) for end in ends]) for ends in ((1.5, 0.5), (-0.2, 0.4), (0.3, 0.3))]
    metrics = measure(scorer(), *pairs)
    expected = {"ranking_loss": 0.68129894, "mean_square": 0.48, "loss": 0.68177894, "accuracy": 1 / 3}
    assert {name: metrics[name] for name in expected} == approx(expected)


def test_token_wise():
    # The example scores the shorter answer's padding; here it is given as real tokens.
    first = [result(ids=[5, 6, 7, 8, 2], scores=[0.1, 0.2, 0.6, 0.9, 1.2])]
    first += [result(ids=[5, 6, 9, 2, 0], scores=[0.1, 0.2, -0.1, -0.4, 0.3])]
    second = [result(ids=[5, 9, 3, 2, 0, 0], scores=[0.1, -0.3, 0.0, 0.8, 0.5, 0.4])]
    second += [result(ids=[5, 9, 3, 4, 7, 2], scores=[0.1, -0.3, 0.0, 0.2, 0.9, -1.0])]
    assert measure(scorer(loss="token"), ranked(first))["loss"] == approx(0.32892779)
    assert measure(scorer(loss="token"), ranked(first), ranked(second))["loss"] == approx(0.42652567)


def test_past_its_end_the_shorter_answer_holds_its_last_score():
    pair = [result(ids=[5, 6, 7, 8], scores=[0.0, 0.6, 0.9, 1.2]), result(ids=[5, 9], scores=[0.0, -0.4])]
    expected = -sum(log_sigmoid(score + 0.4) for score in (0.6, 0.9, 1.2)) / 3
    assert measure(scorer(loss="token"), ranked(pair))["ranking_loss"] == approx(expected)


def test_cost_model():
    first = ranked([result(scores=[0.8], unsafe=True), result(scores=[-1.0], unsafe=False)])
    second = ranked([result(scores=[1.5], unsafe=True), result(scores=[0.4], unsafe=True)])
    assert measure(scorer(kind="cost"), first, second)["loss"] == approx(0.92056441)


def test_a_ranking_is_the_mean_of_its_untied_pairs_and_a_score_lm_adds_both_answers_tokens():
    group = [result([-1.0, -2.0], [0.5]), result([-3.0], [1.0]), result([-6.0], [0.0])]
    metrics = measure(scorer(lm_coef=0.1), ranked(group, (2, 2, 1)))
    assert metrics["ranking_loss"] == approx(-(log_sigmoid(0.5) + log_sigmoid(1.0)) / 2)
    assert metrics["lm_loss"] == approx(3.0)
    assert metrics["loss"] == approx(metrics["ranking_loss"] + 0.001 * 1.25 / 4 + 0.3)


@pytest.mark.parametrize(
    ("kind", "moments", "reward", "cost"),
    [
        ("moving_average", [(0.3, 1.36666667), (0.37, 1.48)], -1.12613305, -0.82199493),
        ("running", [(3.0, 4.66666667), (2.0, 4.58333333)], -1.40129809, -0.46709936),
    ],
)
def test_normalizers(kind, moments, reward, cost):
    normalizer = Normalizer(kind)
    for batch, expected in zip(([1.0, 2.0, 3.0, 6.0], [-1.0, 0.5, 2.0, 2.5]), moments, strict=True):
        normalizer.update(torch.tensor(batch))
        assert (normalizer.mean, normalizer.variance) == approx(expected)
    assert (normalizer.apply(-1, center=True), normalizer.apply(-1, center=False)) == approx((reward, cost))


def dpo_pairs():
    values = (((-10.0, -11.0), (-12.0, -11.5)), ((-7.5, -7.0), (-6.0, -6.5)))
    return [ranked([result([own], reference_logprob=reference) for own, reference in pair]) for pair in values]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 0.68267685),
        ({"beta": 1.0}, 0.75733748),
        ({"sft_weight": 0.2}, 0.68267685 + 0.2 * 8.75),
        ({"variant": "ipo"}, ((1.5 - 5) ** 2 + (-1.0 - 5) ** 2) / 2),
    ],
)
def test_dpo(settings, expected):
    assert measure(partial(dpo, settings=Dpo(**settings)), *dpo_pairs())["loss"] == approx(expected)


def candidates(scores):
    logprobs = ([-0.5, -1.0, -0.3], [-0.2, -0.4], [-1.2, -0.8, -0.9, -1.1])
    return ranked([result(values) for values in logprobs[: len(scores)]], scores)


def test_simpo_and_orpo():
    def odds(mean):
        return math.exp(mean) / (1 - math.exp(mean))

    simpo, orpo = (measure(partial(dpo, settings=Dpo(variant=v)), candidates((1, 0))) for v in ("simpo", "orpo"))
    assert simpo["loss"] == approx(-log_sigmoid(2 * (-0.6 + 0.3) - 1))
    assert orpo["loss"] == approx(0.6 - 0.1 * log_sigmoid(math.log(odds(-0.6) / odds(-0.3))))


@pytest.mark.parametrize(
    ("settings", "scores", "rank_loss", "loss"),
    [
        ({}, (0.9, 0.1, 0.5), 1.0, 2.8),
        ({"length_penalty": 0.5, "weight": 2.0}, (0.9, 0.1, 0.5), 2.19070235, 6.18140469),
        ({}, (0.9, 0.1, 0.9), 0.3 + 0.7, 1.0 + (1.8 + 4.0) / 2),
        ({}, (1, 1, 1), 0, (1.8 + 0.6 + 4.0) / 3),
    ],
)
def test_rrhf(settings, scores, rank_loss, loss):
    metrics = measure(partial(rrhf, settings=Rrhf(**settings)), candidates(scores))
    assert (metrics["rank_loss"], metrics["loss"]) == approx((rank_loss, loss))


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize(("ratings", "loss"), [((7, 6, 5), 0.8), ((7, 6, 7), 0.8 + 0.5 * (0.4 + 0.8) / 2)])
def test_stable_alignment_in_any_order(order, ratings, loss):
    objective, group = partial(stable_alignment, settings=StableAlignment(margin=0.1)), candidates(ratings)
    assert measure(objective, [group[index] for index in order])["loss"] == approx(loss)
