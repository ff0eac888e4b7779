"""Runs an objective over a step's groups in micro-batches, so that their size never changes the result."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from burnish.data.groups import Group, TokenSequence
from burnish.engine.balancing import RoutedPass
from burnish.errors import InputError, suggest
from burnish.model.forward import MicroBatch, Model, outputs_of
from burnish.model.routing import Tally
from burnish.objectives.names import LOOP_METRICS
from burnish.objectives.terms import Objective, Outputs, Term, TokenResults, count_units, set_aside
from burnish.objectives.transfer import moved
from burnish.parallel.model import mesh_of, shards_eagerly

Metrics = dict[str, Any]


@dataclass(frozen=True)
class Loss:
    objective: Objective
    outputs: Outputs = field(default_factory=Outputs)
    # A coupled objective gets one whole group per call. Any other gets whichever sequences share a micro-batch.
    coupled: bool = False
    # Sequences whose gradient is known to be zero: they count in the divisors, and are not computed.
    skipped: Collection[TokenSequence] = ()


@dataclass
class MetricAccumulator:
    """Adds up terms over micro-batches. Each is divided by a count over the whole step."""

    counts: Counter[str] = field(default_factory=Counter)
    computed_counts: Counter[str] = field(default_factory=Counter)  # without skipped sequences, for metrics
    computed_tokens: int = 0
    terms: dict[str, Term] = field(default_factory=dict)
    routed: Tally = field(default_factory=Tally)

    def add(self, terms: dict[str, Term]) -> Tensor:
        """Returns these terms' share of the step's loss."""
        self.merge(terms)
        shares = [term.weight * self._mean(term) for term in terms.values() if term.weight]
        if not shares:
            raise InputError("objective: no term has a weight, so there is no loss. Give one the weight 1.")
        return torch.stack(shares).sum()

    def merge(self, terms: dict[str, Term]) -> None:
        for name, (total, per, weight) in terms.items():
            units = [*self.counts] if weight else [*self.counts, "max"]  # a loss must be a sum
            if per not in units:
                raise InputError(f"objective: the term '{name}' cannot be per '{per}' here. {suggest(per, units)}")
            total = total.detach()
            if name in self.terms:
                before = self.terms[name].total.to(total.device)
                total = torch.maximum(before, total) if per == "max" else before + total
            self.terms[name] = Term(total, per, weight)

    def _mean(self, term: Term) -> Tensor:
        return term.total / max(1, (self.counts if term.weight else self.computed_counts)[term.per])

    def metrics(self) -> Metrics:
        means = {name: float(self._mean(term)) for name, term in self.terms.items()}
        weighted = (term.weight * means[name] for name, term in self.terms.items() if term.weight)
        routed = self.routed.metrics()
        return means | routed | {"loss": sum(weighted, routed.get("balance_loss", 0.0))}


def run_pass(
    model: Model,
    groups: Sequence[Group],
    loss: Loss,
    micro_tokens: int,
    totals: MetricAccumulator | None = None,
    scale: float = 1.0,
) -> MetricAccumulator:
    """Accumulates gradients, unless they are turned off. An evaluation may go on with earlier `totals`."""
    totals, counts = totals or MetricAccumulator(), count_units(groups, ranked=loss.coupled)
    routed = RoutedPass(model, groups, loss.outputs, loss.skipped, micro_tokens, totals.routed)
    loss, outputs = replace(loss, outputs=routed.outputs), routed.outputs
    groups = [kept for group in groups if (kept := [sequence for sequence in group if sequence not in loss.skipped])]
    totals.counts.update(counts)  # which keeps a count of 0, as of pairs where all are tied
    totals.computed_counts += count_units(groups, ranked=loss.coupled) if loss.skipped else counts
    _move_attached([sequence for group in groups for sequence in group], model.hardware.device)
    on_this_rank = MetricAccumulator(totals.counts)

    def finish(units: list[Group], results: list[TokenResults]) -> Tensor:
        remaining = iter(results)
        calls = [[next(remaining) for _ in unit] for unit in units] if loss.coupled else [results]
        return torch.stack([on_this_rank.add(_terms(loss, call)) for call in calls]).sum() * scale

    units = groups if loss.coupled else [[sequence] for group in groups for sequence in group]
    budget = 0 if shards_eagerly(model) and torch.is_grad_enabled() else micro_tokens
    large = [len(unit) > 1 and model.cost(unit, outputs) > budget for unit in units]
    small = [unit for unit, is_large in zip(units, large, strict=True) if not is_large]
    parts = [[small[index] for index in part] for part in model.split(small, micro_tokens, outputs)]
    whole = [MicroBatch([sequence for unit in part for sequence in unit], partial(finish, part)) for part in parts]
    with model.adapter_dropout(torch.is_grad_enabled()), model.on_device():
        pieces = _in_pieces(model, list(compress(units, large)), loss, micro_tokens, totals, scale)
        micro_batches = whole + pieces + routed.skipped
        totals.computed_tokens += sum(model.cost(micro_batch.sequences, outputs) for micro_batch in micro_batches)
        with routed.watching(micro_batches, scale) as watched:
            model.execute(micro_batches if torch.is_grad_enabled() else whole, watched)
    mesh = mesh_of(model)
    on_host = {name: term._replace(total=term.total.cpu()) for name, term in on_this_rank.terms.items()}
    for terms in mesh.world.gather({} if mesh.tensor.rank else on_host):
        totals.merge(terms)
    return totals


def _move_attached(sequences: list[TokenSequence], device: torch.device) -> None:
    """Ahead of the pass: a copy between a forward and its backward would leave a GPU idle."""
    for sequence, attached in zip(sequences, moved([s.attached for s in sequences], device), strict=True):
        sequence.attached = attached


def _terms(loss: Loss, results: list[TokenResults]) -> dict[str, Term]:
    terms = loss.objective(results)
    if not isinstance(terms, dict) or not all(map(_is_scalar_term, terms.values())):
        raise InputError("objective: return a dict of burnish.objectives.terms.Term, each with a scalar tensor.")
    # A weighted term may be called loss, since it is part of that figure.
    plain_loss = "loss" in terms and not terms["loss"].weight
    taken = LOOP_METRICS | {"balance_loss"} | ({"loss"} if plain_loss else set())
    return set_aside(terms, lambda name: name in taken or name.startswith("expert_load"))


def _is_scalar_term(term: object) -> bool:
    return isinstance(term, Term) and isinstance(term.total, Tensor) and term.total.dim() == 0


def _in_pieces(
    model: Model, groups: list[Group], loss: Loss, micro_tokens: int, totals: MetricAccumulator, scale: float
) -> list[MicroBatch]:
    """Coupled groups that do not fit: the loss's gradient at the token results is found first, without
    activations. The micro-batches run each piece again, to carry its share back to the weights."""
    if not groups:
        return []
    singles = [[sequence] for group in groups for sequence in group]
    pieces = [[singles[index][0] for index in part] for part in model.split(singles, micro_tokens, loss.outputs)]
    found = model.results_of(pieces, loss.outputs)
    leaves = {sequence: [t.requires_grad_() for t in outputs_of([result])] for sequence, result in found.items()}
    for group in groups:
        share = totals.add(_terms(loss, [found[sequence] for sequence in group])) * scale
        if share.requires_grad:
            share.backward()

    def finish(results: list[TokenResults]) -> Tensor | None:
        pairs = zip(outputs_of(results), (leaf.grad for r in results for leaf in leaves[r.sequence]), strict=True)
        # Without a gradient the share is zero, but the balancing loss still needs the backward pass.
        products = [output[:0].sum() if grad is None else (output * grad).sum() for output, grad in pairs]
        return torch.stack(products).sum() if products else None

    return [MicroBatch(piece, finish) for piece in pieces]
