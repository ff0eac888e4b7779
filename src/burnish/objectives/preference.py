"""Losses on the log-probs of one prompt's ranked answers. docs/offline.md has the formulas."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from burnish.config.methods import Dpo, Rrhf, StableAlignment
from burnish.objectives.terms import Term, TokenResults, differences, ranking_metrics


def _totals_and_lengths(results: list[TokenResults]) -> tuple[Tensor, Tensor]:
    totals = torch.stack([result.logprobs.sum() for result in results])
    return totals, totals.new_tensor([len(result.logprobs) for result in results])


def _best(results: list[TokenResults]) -> list[int]:
    top = max(result.sequence.score for result in results)
    return [index for index, result in enumerate(results) if result.sequence.score == top]


def dpo(results: list[TokenResults], *, settings: Dpo) -> dict[str, Term]:
    """A ranking counts as the mean of its pairs."""
    totals, lengths = _totals_and_lengths(results)
    beta, best, terms = settings.beta or 0.0, _best(results), {}
    if settings.variant == "simpo":
        rewards = beta * totals / lengths
        losses = -logsigmoid(differences(rewards, results) - (settings.margin or 0.0))
    elif settings.variant == "orpo":
        means = (totals / lengths).clamp(max=-1e-7)  # a certain answer has infinite odds
        rewards = means - (-means.expm1()).log()
        losses = -beta * logsigmoid(differences(rewards, results))
        terms["nll_loss"] = Term(-(totals / lengths)[best].mean(), "group", 1.0)
    else:
        rewards = beta * (totals - torch.stack([r.sequence.attached["reference_logprob"] for r in results]).to(totals))
        margins = differences(rewards, results)
        losses = -logsigmoid(margins) if settings.variant == "dpo" else ((margins - 0.5) / beta).square()
    if settings.sft_weight:
        terms["sft_loss"] = Term(-totals[best].sum(), "best_token", settings.sft_weight)
    return {"preference_loss": Term(losses.mean(), "group", 1.0), **terms, **ranking_metrics(rewards, results)}


def rrhf(results: list[TokenResults], *, settings: Rrhf) -> dict[str, Term]:
    totals, lengths = _totals_and_lengths(results)
    scores = totals / lengths**settings.length_penalty
    return {
        "rank_loss": Term((-differences(scores, results)).relu().sum(), "group", settings.weight),
        "sft_loss": Term(-totals[_best(results)].mean(), "group", 1.0),
        **ranking_metrics(scores, results),
    }


def stable_alignment(results: list[TokenResults], *, settings: StableAlignment) -> dict[str, Term]:
    totals, lengths = _totals_and_lengths(results)
    losses, best = -totals / lengths, _best(results)
    shortfalls = losses.new_tensor([results[best[0]].sequence.score - result.sequence.score for result in results])
    hinges = (losses[best, None] - losses + settings.margin * shortfalls).relu() * (shortfalls > 0)
    return {
        "sft_loss": Term(losses[best].mean(), "group", 1.0),
        "hinge_loss": Term(hinges.sum(1).mean(), "group", settings.weight),
        **ranking_metrics(-losses, results),
    }
