"""Runs an objective over a step's groups in micro-batches, so that their size never changes the result."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from burnish.data.groups import Group, TokenSequence
from burnish.errors import InputError, suggest
from burnish.model.forward import Model
from burnish.objectives.terms import UNITS, Objective, Term, TokenResults, Wants, count_units


@dataclass
class Pass:
    model: Model
    objective: Objective
    wants: Wants
    groups: list[Group]
    # A coupled objective gets one whole group per call. Any other gets whichever sequences share a micro-batch.
    coupled: bool = False
    # Sequences whose gradient is known to be zero: they count in the divisors, and are not computed.
    idle: set[TokenSequence] = field(default_factory=set)

    def active(self) -> list[Group]:
        groups = ([sequence for sequence in group if sequence not in self.idle] for group in self.groups)
        return [group for group in groups if group]


class Tally:
    """Adds up terms over micro-batches, each divided by a count over the whole step."""

    def __init__(self, counts: Counter[str], computed_counts: Counter[str]) -> None:
        self._counts, self._computed_counts = counts, computed_counts
        self._values: dict[str, Tensor] = {}
        self.computed_tokens = 0

    def add(self, terms: dict[str, Term]) -> Tensor:
        """Returns these terms' share of the step's loss."""
        shares = []
        for name, (total, per, weight) in terms.items():
            if per == "max":
                self._values[name] = torch.maximum(self._values.get(name, total), total).detach()
                continue
            if per not in UNITS:
                raise InputError(f"objective: the term '{name}' is per '{per}'. {suggest(per, [*UNITS, 'max'])}")
            mean = total / max(1, (self._counts if weight else self._computed_counts)[per])
            if name != "loss":
                self._values[name] = self._values.get(name, 0) + mean.detach()
            if weight:
                shares.append(weight * mean)
        if not shares:
            raise InputError("objective: no term has a weight, so there is no loss. Give one the weight 1.")
        loss = torch.stack(shares).sum()
        self._values["loss"] = self._values.get("loss", 0) + loss.detach()
        return loss

    def metrics(self) -> dict[str, Any]:
        return {"loss": 0.0, **{name: float(value) for name, value in self._values.items()}}


def run_pass(work: Pass, micro_tokens: int) -> Tally:
    """Accumulates gradients, unless they are turned off."""
    model, groups = work.model, work.active()
    tally = Tally(count_units(work.groups), count_units(groups))
    units = groups if work.coupled else [[sequence] for group in groups for sequence in group]
    for part in model.split(units, micro_tokens):
        sequences = [sequence for index in part for sequence in units[index]]
        cost = model.cost(sequences)
        if work.coupled and len(part) == 1 and len(sequences) > 1 and cost > micro_tokens:
            _run_in_pieces(work, sequences, micro_tokens, tally)
            continue
        tally.computed_tokens += cost
        results = iter(model.run(sequences, work.wants))
        calls = [[next(results) for _ in units[index]] for index in part] if work.coupled else [list(results)]
        loss = torch.stack([tally.add(_terms(work, call)) for call in calls]).sum()
        if loss.requires_grad:
            loss.backward()
    return tally


def _terms(work: Pass, results: list[TokenResults]) -> dict[str, Term]:
    terms = work.objective(results)
    if not isinstance(terms, dict) or not all(
        isinstance(term, Term) and term.total.dim() == 0 for term in terms.values()
    ):
        raise InputError("objective: return a dict of burnish.objectives.terms.Term, each with a scalar tensor.")
    if balances := [result.balance for result in results if result.balance is not None]:
        terms["balance_loss"] = Term(torch.stack(balances).sum(), "sequence", 1.0)
    return terms


def _run_in_pieces(work: Pass, group: Group, micro_tokens: int, tally: Tally) -> None:
    """A coupled group that does not fit: the loss's gradient at the token results is found first, without
    activations, and each piece is then run again to carry its share back to the weights."""
    model = work.model
    pieces = [[group[index] for index in part] for part in model.split([[s] for s in group], micro_tokens)]
    tally.computed_tokens += sum(map(model.cost, pieces))
    with torch.no_grad(), model.hardware.replayed_randomness():
        found = {result.sequence: result for piece in pieces for result in model.run(piece, work.wants)}
    leaves = {sequence: [t.requires_grad_() for t in _outputs([result])] for sequence, result in found.items()}
    loss = tally.add(_terms(work, [found[sequence] for sequence in group]))
    if not torch.is_grad_enabled():
        return
    loss.backward()
    for piece in pieces:
        upstream = [leaf.grad for sequence in piece for leaf in leaves[sequence]]
        pairs = zip(_outputs(model.run(piece, work.wants)), upstream, strict=True)
        if products := [(output * grad).sum() for output, grad in pairs if grad is not None and output.requires_grad]:
            torch.stack(products).sum().backward()


def _outputs(results: Sequence[TokenResults]) -> list[Tensor]:
    return [v for result in results for v in vars(result).values() if isinstance(v, Tensor) and v.numel()]
