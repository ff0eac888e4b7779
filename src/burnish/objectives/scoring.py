"""Bradley-Terry losses for reward and cost models, and their normalisers. See docs/reward-models.md."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from burnish.config.methods import RewardModel
from burnish.data.groups import ordered_pairs
from burnish.data.tree import shared_length
from burnish.objectives.rankings import ranking_metrics
from burnish.objectives.terms import Term, TokenResults
from burnish.objectives.transfer import sent


def bradley_terry(results: list[TokenResults], *, settings: RewardModel, lm_coef: float) -> dict[str, Term]:
    """A ranking counts as the mean of its pairs."""
    ends = torch.stack([result.scores[-1] for result in results])
    ordered = ordered_pairs([result.sequence for result in results])
    pairs = sent(ordered, ends.device).T
    signs: Tensor | None = None
    if settings.kind == "cost":
        unsafe = torch.stack([result.sequence.attached["unsafe"] for result in results]).to(ends.device)
        signs = torch.where(unsafe.bool(), 1, -1)[pairs, None]
    if settings.loss == "token":
        spans = [_compared_scores(results[better], results[worse]) for better, worse in ordered]
        each = [_pair_losses(span, None if signs is None else signs[:, index]) for index, span in enumerate(spans)]
        ranking, square, *safety = (torch.stack(losses) for losses in zip(*each, strict=True))
    else:
        ranking, square, *safety = _pair_losses(ends[pairs, None], signs)

    terms = {
        "ranking_loss": Term(ranking.mean(), "group", 1.0),
        "mean_square": Term(square.mean(), "group", settings.regularization),
        "score": Term(ends.sum(), "sequence"),
        **ranking_metrics(ends, results, pairs),
    }
    if safety:
        terms["safety_loss"] = Term(safety[0].mean(), "group", 1.0)
        terms["safety_accuracy"] = Term(((ends > 0) == unsafe).sum(), "sequence")
    if lm_coef:
        terms["lm_loss"] = Term(-torch.cat([result.logprobs for result in results]).sum(), "token", lm_coef)
    return terms


def _pair_losses(scores: Tensor, signs: Tensor | None) -> list[Tensor]:
    """From [2, ..., tokens], each pair's ranking loss and mean square, and with signs its safety loss."""
    losses = [-logsigmoid(scores[0] - scores[1]).mean(-1), scores.square().mean((0, -1))]
    return losses if signs is None else [*losses, -logsigmoid(signs * scores).mean(-1).sum(0)]


def _compared_scores(first: TokenResults, second: TokenResults) -> Tensor:
    """From the first token that differs to the later end. Past its end, the shorter completion holds its last score."""
    start = shared_length(first.sequence.ids, second.sequence.ids)
    span = torch.arange(start, max(len(first.scores), len(second.scores)), device=first.scores.device)
    return torch.stack([result.scores[span.clamp(max=len(result.scores) - 1)] for result in (first, second)])


@dataclass
class Normalizer:
    kind: str = "none"
    momentum: float = 0.9
    mean: float = 0.0
    variance: float = 1.0
    count: int = 0
    applies: bool = True  # or the statistics are only kept

    def update(self, scores: Tensor) -> None:
        """Takes a whole step's scores, and their sample variance."""
        size, mean = len(scores), float(scores.double().mean())
        variance = float(scores.double().var()) if size > 1 else 0.0
        total = self.count + size
        if self.kind == "moving_average":
            self.mean = self.momentum * self.mean + (1 - self.momentum) * mean
            self.variance = self.momentum * self.variance + (1 - self.momentum) * variance
        elif self.kind == "running":
            shift = mean - self.mean
            squares = self.variance * self.count + variance * size + shift**2 * self.count * size / total
            self.variance = squares / total
            self.mean += shift * size / total
        self.count = total

    def apply(self, score: Any, *, center: bool) -> Any:
        """A cost is not centred, since its sign says whether the completion is safe."""
        if self.kind == "none" or not self.applies:
            return score
        return (score - self.mean * center) / (self.variance**0.5 + 1e-8)
