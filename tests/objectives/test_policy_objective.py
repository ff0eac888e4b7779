import math
from functools import partial

import pytest
import torch
from pytest import approx

from burnish.config.online import Rl
from burnish.config.sections import Optim
from burnish.data.groups import TokenSequence
from burnish.engine.passes import MetricAccumulator
from burnish.engine.schedules import learning_rate
from burnish.objectives.advantages import advantages
from burnish.objectives.policy import clipped_loss, kl_k3, policy_gradient
from burnish.objectives.terms import TokenResults, count_units

tensor = torch.tensor


def test_group_advantages():
    groups = [tensor([1.0, 0, 0, 1]), tensor([0.2, 0.9, 0.4, -0.5])]
    scaled, centered = (torch.cat(advantages(groups, "group", scale)).tolist() for scale in (True, False))
    assert scaled[:4] == approx([0.8660239, -0.8660239, -0.8660239, 0.8660239])
    assert scaled[4:] == approx([-0.0861726, 1.1202438, 0.2585178, -1.292589], abs=1e-6)
    assert centered == approx([0.5, -0.5, -0.5, 0.5, -0.05, 0.65, 0.15, -0.75])


def test_other_baselines():
    groups = [tensor([1.0, 2, 6]), tensor([3.0])]
    assert advantages(groups[:1], "leave_one_out", False)[0].tolist() == approx([1 - 4, 2 - 3.5, 6 - 1.5])
    assert torch.cat(advantages(groups, "batch", False)).tolist() == approx([-2, -1, 3, 0])
    assert torch.cat(advantages(groups, "none", False)).tolist() == [1, 2, 6, 3]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_equal_rewards_give_exactly_zero(dtype):
    groups = [tensor(rewards, dtype=dtype) for rewards in ([1.0] * 4, [0.0] * 4, [0.35] * 7)]
    assert not torch.cat(advantages(groups, "group", True)).any()


def test_a_small_bf16_difference_survives():
    [values] = advantages([tensor([2, 2, 2, 2.015625], dtype=torch.bfloat16)], "group", True)
    assert values.sign().tolist() == [-1, -1, -1, 1]
    assert float(values.sum()) == approx(0, abs=1e-6)


def test_k3():
    values = kl_k3(tensor([-1.0, -0.5, -2.0, -0.7]), tensor([-1.2, -0.4, -1.0, -0.7]))
    assert values.tolist() == approx([0.018730753, 0.0051709181, 0.71828183, 0.0], abs=1e-7)


def result(logprobs, **attached):
    sequence = TokenSequence.from_parts([1], [5] * len(logprobs))
    sequence.attached = {name: tensor(values) for name, values in attached.items()}
    return TokenResults(sequence, tensor(logprobs), tensor([]), tensor([]))


@pytest.mark.parametrize(
    ("average", "expected"), [("token", 0.19111467), ("sequence", 0.068490016), ("constant", 0.19111467 * 6 / 20)]
)
def test_the_clipped_loss_under_each_average(average, expected):
    results = [
        result([-0.7, -1.5, -0.5, -2.0], old_logprobs=[-1.0, -1.0, -1.0, -1.5], advantages=[1.0, 0.5, -1.0, -2.0]),
        result([-1.4, -0.95], old_logprobs=[-1.5, -0.9], advantages=[0.8, -0.3]),
    ]
    objective = partial(policy_gradient, settings=Rl(average=average), max_new_tokens=10)
    counts = count_units([[r.sequence for r in results]])
    for calls in ([results], [results[:1], results[1:]]):
        tally = MetricAccumulator(counts=counts, computed_counts=counts)
        for call in calls:
            tally.add(objective(call))
        assert tally.metrics()["loss"] == approx(expected, abs=1e-6)
        assert tally.metrics()["clipped"] == approx(2 / 6)


def test_clipping_is_asymmetric_and_removes_the_gradient():
    log_ratio = tensor([math.log(1.25), math.log(1.3), math.log(0.75), 200.0], requires_grad=True)
    loss, _ = clipped_loss(log_ratio, tensor([1.0, 1.0, -1.0, 1.0]), 0.2, 0.28)
    loss.sum().backward()
    assert loss.tolist() == approx([-1.25, -1.28, 0.8, -1.28])
    assert log_ratio.grad.tolist() == approx([-1.25, 0, 0, 0])


WARM = [0.0, 0.0001, 0.0005, 0.001]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "constant"}, [*WARM, 0.001, 0.001, 0.001, 0.001]),
        ({"schedule": "linear"}, [*WARM, 0.00098888889, 0.0005, 0, 0]),
        ({"schedule": "cosine"}, [*WARM, 0.00099969541, 0.0005, 0, 0]),  # it does not rise again after its end
        ({"schedule": "cosine", "min_lr": 1e-4}, [*WARM, 0.00099972587, 0.00055, 0.0001, 0.0001]),
        ({"schedule": "exponential"}, [*WARM, 0.00095, 9.9440257e-05, 9.8883647e-06, 5.9205292e-06]),
        (
            {"schedule": "noam"},
            [0, 3.1622777e-05, 0.00015811388, 0.00031622777, 0.00030151134, 0.00013483997, 0.0001, 9.5346259e-05],
        ),
    ],
)
@pytest.mark.parametrize("warmup", [10, 0.1])
def test_schedules(settings, expected, warmup):
    optim = Optim(lr=1e-3, warmup=warmup, **settings)
    assert [learning_rate(optim, done, 100) for done in (0, 1, 5, 10, 11, 55, 100, 110)] == approx(expected, rel=1e-6)


def test_the_decay_may_end_before_the_run():
    optim = Optim(lr=1.0, schedule="linear", decay_steps=10)
    assert [learning_rate(optim, done, 100) for done in (0, 5, 10, 50)] == [1, 0.5, 0, 0]
