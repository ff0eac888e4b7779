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


@dataclass
class Tally:
    """Adds up terms over micro-batches. Each is divided by a count over the whole step."""

    counts: Counter[str] = field(default_factory=Counter)
    computed_counts: Counter[str] = field(default_factory=Counter)  # without idle sequences, for metrics
    computed_tokens: int = 0
    terms: dict[str, Term] = field(default_factory=dict)

    def add(self, terms: dict[str, Term]) -> Tensor:
        """Returns these terms' share of the step's loss."""
        for name, (total, per, weight) in terms.items():
            if per.partition("/")[0] not in (*UNITS, "max"):
                raise InputError(f"objective: the term '{name}' is per '{per}'. {suggest(per, [*UNITS, 'max'])}")
            total = total.detach()
            if name in self.terms:
                total = torch.maximum(self.terms[name].total, total) if per == "max" else self.terms[name].total + total
            self.terms[name] = Term(total, per, weight)
        shares = [term.weight * self._mean(term) for term in terms.values() if term.weight]
        if not shares:
            raise InputError("objective: no term has a weight, so there is no loss. Give one the weight 1.")
        return torch.stack(shares).sum()

    def _mean(self, term: Term) -> Tensor:
        return term.total / max(1, (self.counts if term.weight else self.computed_counts)[term.per])

    def metrics(self) -> dict[str, Any]:
        means = {name: float(self._mean(term)) for name, term in self.terms.items()}
        return {
            **means,
            "loss": sum((term.weight * means[name] for name, term in self.terms.items() if term.weight), 0.0),
        }


def run_pass(work: Pass, micro_tokens: int, tally: Tally | None = None) -> Tally:
    """Accumulates gradients, unless they are turned off. An evaluation may go on with an earlier `tally`."""
    model, groups, tally = work.model, work.active(), tally or Tally()
    tally.counts += count_units(work.groups, ranked=work.coupled)
    tally.computed_counts += count_units(groups, ranked=work.coupled)
    units = groups if work.coupled else [[sequence] for group in groups for sequence in group]
    with model.adapter_dropout(torch.is_grad_enabled()):
        for part in model.split(units, micro_tokens, work.wants):
            _run_micro_batch(work, [units[index] for index in part], micro_tokens, tally)
    return tally


def _run_micro_batch(work: Pass, units: list[Group], micro_tokens: int, tally: Tally) -> None:
    sequences = [sequence for unit in units for sequence in unit]
    cost = work.model.cost(sequences, work.wants)
    if work.coupled and len(units) == 1 and len(sequences) > 1 and cost > micro_tokens:
        return _run_in_pieces(work, sequences, micro_tokens, tally)
    tally.computed_tokens += cost
    results = iter(work.model.run(sequences, work.wants))
    calls = [[next(results) for _ in unit] for unit in units] if work.coupled else [list(results)]
    loss = torch.stack([tally.add(_terms(work, call)) for call in calls]).sum()
    if loss.requires_grad:
        loss.backward()


def _terms(work: Pass, results: list[TokenResults]) -> dict[str, Term]:
    for sequence in (result.sequence for result in results):
        sequence.attached = {name: value.to(work.model.hardware.device) for name, value in sequence.attached.items()}
    terms = work.objective(results)
    if not isinstance(terms, dict) or not all(map(_is_scalar_term, terms.values())):
        raise InputError("objective: return a dict of burnish.objectives.terms.Term, each with a scalar tensor.")
    if balances := [result.balance for result in results if result.balance is not None]:
        terms["balance_loss"] = Term(torch.stack(balances).sum(), "sequence", 1.0)
    return terms


def _is_scalar_term(term: object) -> bool:
    return isinstance(term, Term) and isinstance(term.total, Tensor) and term.total.dim() == 0


def _run_in_pieces(work: Pass, group: Group, micro_tokens: int, tally: Tally) -> None:
    """A coupled group that does not fit: the loss's gradient at the token results is found first, without
    activations, and each piece is then run again to carry its share back to the weights."""
    model = work.model
    pieces = [[group[index] for index in part] for part in model.split([[s] for s in group], micro_tokens, work.wants)]
    tally.computed_tokens += sum(model.cost(piece, work.wants) for piece in pieces)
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
