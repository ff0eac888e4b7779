"""The clipped policy gradient with a KL penalty. docs/grpo.md has the formulas."""

import torch
from torch import Tensor

from burnish.config.methods import Rl
from burnish.objectives.terms import Term, TokenResults

# exp() of a larger log-ratio overflows, and a zero gradient times infinity is NaN.
_LOG_RATIO_LIMIT = 20.0


def clipped_loss(log_ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Per token: the loss, and whether clipping removed its gradient."""
    ratio = log_ratio.clamp(max=_LOG_RATIO_LIMIT).exp()
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    return torch.where(clipped > plain, clipped, plain), clipped > plain


def kl_k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    log_ratio = (reference - logprobs).clamp(max=_LOG_RATIO_LIMIT)
    return log_ratio.expm1() - log_ratio


def _attached(results: list[TokenResults], name: str) -> Tensor:
    return torch.cat([result.sequence.attached[name] for result in results])


def _average(per_token: Tensor, weight: float, results: list[TokenResults], settings: Rl, longest: int) -> Term:
    if settings.average == "token":
        return Term(per_token.sum(), "token", weight)
    if settings.average == "constant":
        return Term(per_token.sum() / longest, "sequence", weight)
    means = [part.mean() for part in per_token.split([len(result.logprobs) for result in results])]
    return Term(torch.stack(means).sum(), "sequence", weight)


def policy_gradient(results: list[TokenResults], *, settings: Rl, max_new_tokens: int) -> dict[str, Term]:
    logprobs = torch.cat([result.logprobs for result in results])
    # A round that feeds one step is on-policy: the old log-probs are these.
    old = _attached(results, "old_logprobs") if "old_logprobs" in results[0].sequence.attached else logprobs.detach()
    bounds = (settings.clip, settings.clip_high or settings.clip)
    loss, clipped = clipped_loss(logprobs - old, _attached(results, "advantages"), *bounds)
    return {
        "policy_loss": _average(loss, 1.0, results, settings, max_new_tokens),
        "clipped": Term(clipped.sum(), "token"),
    }


def kl_penalty(results: list[TokenResults], weight: float, settings: Rl, max_new_tokens: int) -> Term:
    per_token = kl_k3(torch.cat([result.logprobs for result in results]), _attached(results, "reference_logprobs"))
    return _average(per_token, weight, results, settings, max_new_tokens)


def logprob_gap(results: list[TokenResults]) -> Term:
    """How far the trainer is from the sampler, both with the weights that drew the sample."""
    gaps = []
    for result in results:
        attached = result.sequence.attached
        trainer = attached.get("old_logprobs", result.logprobs.detach())
        gaps.append((trainer - attached["sampler_logprobs"]).abs().max())
    return Term(torch.stack(gaps).max(), "max")
