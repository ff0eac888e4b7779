"""What the losses on one prompt's ranked completions share."""

import torch
from torch import Tensor

from burnish.data.groups import ordered_pairs
from burnish.objectives.terms import Term, TokenResults
from burnish.objectives.transfer import sent


def totals_and_lengths(results: list[TokenResults]) -> tuple[Tensor, Tensor]:
    """Each completion's summed log-prob, and its number of tokens."""
    totals = torch.stack([result.logprobs.sum() for result in results])
    return totals, sent([len(result.logprobs) for result in results], totals.device, totals.dtype)


def best_of(results: list[TokenResults], device: torch.device) -> Tensor:
    """The indices of those with the highest score."""
    top = max(result.sequence.score for result in results)
    return sent([index for index, result in enumerate(results) if result.sequence.score == top], device)


def pairs_of(results: list[TokenResults], device: torch.device) -> Tensor:
    """[2, pairs]: the index of the better and of the worse sequence in each ordered pair of the group."""
    return sent(ordered_pairs([result.sequence for result in results]), device).view(-1, 2).T


def differences(values: Tensor, results: list[TokenResults], pairs: Tensor | None = None) -> Tensor:
    """For each ordered pair, the better sequence's value minus the worse one's. `pairs` spares finding them again."""
    better, worse = pairs_of(results, values.device) if pairs is None else pairs
    return values[better] - values[worse]


def ranking_metrics(values: Tensor, results: list[TokenResults], pairs: Tensor | None = None) -> dict[str, Term]:
    """A tie in the values counts as wrong."""
    margins = differences(values.detach(), results, pairs)
    return {"accuracy": Term((margins > 0).sum(), "pair"), "margin": Term(margins.sum(), "pair")}
