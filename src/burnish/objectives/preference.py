"""Losses on the log-probs of one prompt's ranked answers. Each method's page in docs/ has its formula."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from burnish.config.methods import Dpo, Rrhf, StableAlignment
from burnish.objectives.terms import Term, TokenResults, differences, pairs_of, ranking_metrics
from burnish.objectives.transfer import sent


def _totals_and_lengths(results: list[TokenResults]) -> tuple[Tensor, Tensor]:
    totals = torch.stack([result.logprobs.sum() for result in results])
    return totals, sent([len(result.logprobs) for result in results], totals.device, totals.dtype)


def _best(results: list[TokenResults], device: torch.device) -> Tensor:
    top = max(result.sequence.score for result in results)
    return sent([index for index, result in enumerate(results) if result.sequence.score == top], device)


def dpo(results: list[TokenResults], *, settings: Dpo) -> dict[str, Term]:
    """A ranking counts as the mean of its pairs."""
    totals, lengths = _totals_and_lengths(results)
    beta, pairs, terms = settings.beta or 0.0, pairs_of(results, totals.device), {}
    if settings.variant == "simpo":
        rewards = beta * totals / lengths
        losses = -logsigmoid(differences(rewards, results, pairs) - (settings.margin or 0.0))
    elif settings.variant == "orpo":
        means = (totals / lengths).clamp(max=-1e-7)  # a certain answer has infinite odds
        rewards = means - (-means.expm1()).log()
        losses = -beta * logsigmoid(differences(rewards, results, pairs))
        terms["nll_loss"] = Term(-(totals / lengths)[_best(results, totals.device)].mean(), "group", 1.0)
    else:
        rewards = beta * (totals - torch.stack([r.sequence.attached["reference_logprob"] for r in results]).to(totals))
        margins = differences(rewards, results, pairs)
        losses = -logsigmoid(margins) if settings.variant == "dpo" else ((margins - 0.5) / beta).square()
    if settings.sft_weight:
        terms["sft_loss"] = Term(-totals[_best(results, totals.device)].sum(), "best_token", settings.sft_weight)
    return {"preference_loss": Term(losses.mean(), "group", 1.0), **terms, **ranking_metrics(rewards, results, pairs)}


def rrhf(results: list[TokenResults], *, settings: Rrhf) -> dict[str, Term]:
    totals, lengths = _totals_and_lengths(results)
    scores, pairs = totals / lengths**settings.length_penalty, pairs_of(results, totals.device)
    return {
        "rank_loss": Term((-differences(scores, results, pairs)).relu().sum(), "group", settings.weight),
        "sft_loss": Term(-totals[_best(results, totals.device)].mean(), "group", 1.0),
        **ranking_metrics(scores, results, pairs),
    }


def stable_alignment(results: list[TokenResults], *, settings: StableAlignment) -> dict[str, Term]:
    totals, lengths = _totals_and_lengths(results)
    losses, best = -totals / lengths, _best(results, totals.device)
    top = max(result.sequence.score for result in results)
    shortfalls = sent([top - result.sequence.score for result in results], losses.device, losses.dtype)
    hinges = (losses[best, None] - losses + settings.margin * shortfalls).relu() * (shortfalls > 0)
    return {
        "sft_loss": Term(losses[best].mean(), "group", 1.0),
        "hinge_loss": Term(hinges.sum(1).mean(), "group", settings.weight),
        **ranking_metrics(-losses, results),
    }
