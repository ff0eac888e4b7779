"""What would wait for a GPU. The meta device stands in for one: it takes copies, and has no values to read."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from burnish.algorithms.dpo import dpo
from burnish.algorithms.rrhf import rrhf
from burnish.algorithms.stable_alignment import stable_alignment
from burnish.config.methods import Dpo, RewardModel, Rrhf, StableAlignment
from burnish.objectives.scoring import bradley_terry
from burnish.objectives.transfer import moved

from support.token_results import ranked, result

META = torch.device("meta")
RECORDS = [
    {"advantages": torch.tensor([1.0, 2.0]), "stale": torch.tensor(True), "values": torch.arange(6.0).view(2, 3).T},
    {"advantages": torch.empty(0), "values": torch.ones(1, 2)},
    {"advantages": torch.tensor([3.0]), "stale": torch.tensor(7)},
]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.names.append(operation.overloadpacket.__name__)
        return operation(*arguments, **keywords or {})


def test_records_move_in_one_copy_per_name_and_type(monkeypatch):
    copies = []
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, _: copies.append(tensor) or tensor.clone())
    assert_close(moved(RECORDS, META), RECORDS, rtol=0, atol=0)
    assert len(copies) == 4


def test_records_that_are_there_are_not_touched():
    with Operations() as seen:
        moved(RECORDS, torch.device("cpu"))
    assert not seen.names


@pytest.mark.parametrize(
    "objective",
    [
        *(partial(dpo, settings=Dpo(variant=name, sft_weight=0.1)) for name in ("dpo", "simpo")),
        partial(dpo, settings=Dpo(variant="orpo")),
        partial(rrhf, settings=Rrhf()),
        partial(stable_alignment, settings=StableAlignment()),
        partial(bradley_terry, settings=RewardModel(kind="cost"), lm_coef=0.1),
        partial(bradley_terry, settings=RewardModel(kind="cost", loss="token"), lm_coef=0.1),
    ],
)
def test_an_objective_reads_no_value_back(objective):
    group = ranked([result(scores=[0.0, 1.0], unsafe=True, reference_logprob=-1.0) for _ in range(3)], (2, 1, 0))
    for one in group:
        one.logprobs, one.scores = one.logprobs.to(META), one.scores.to(META)
        (one.sequence.attached,) = moved([one.sequence.attached], META)
    assert all(term.total.is_meta for term in objective(group).values())


def test_the_sequence_loss_takes_all_pairs_at_once_and_equals_the_loss_pair_by_pair():
    def run(loss, size):
        ends = torch.linspace(-1, 2, size).requires_grad_()
        group = ranked([result(unsafe=index % 3 == 0) for index in range(size)], range(size))
        for one, end in zip(group, ends, strict=True):
            one.scores = end.expand(2)  # only the last tokens differ, so the two losses are the same
        with Operations() as seen:
            terms = bradley_terry(group, settings=RewardModel(kind="cost", loss=loss, regularization=0.1), lm_coef=0)
        sum(term.total * term.weight for term in terms.values()).backward()
        return SimpleNamespace(results=(terms, ends.grad), kernels=[name for name in seen.names if name != "select"])

    together, apart = run("sequence", 5), run("token", 5)
    assert together.kernels == run("sequence", 2).kernels
    assert_close(together.results[1], apart.results[1])
    assert_close(*({name: term.total for name, term in own.results[0].items()} for own in (together, apart)))
