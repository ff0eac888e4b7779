"""The clipped policy gradient with a KL penalty. docs/grpo.md has the formulas."""

import torch
from torch import Tensor

from burnish.config.sections import Rl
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


def grpo(results: list[TokenResults], *, settings: Rl, kl: float, max_new_tokens: int) -> dict[str, Term]:
    logprobs = torch.cat([result.logprobs for result in results])

    def attached(name: str) -> Tensor:
        return torch.cat([result.sequence.attached[name] for result in results]).to(logprobs.device)

    def average(per_token: Tensor, weight: float) -> Term:
        if settings.average == "token":
            return Term(per_token.sum(), "token", weight)
        if settings.average == "constant":
            return Term(per_token.sum() / max_new_tokens, "sequence", weight)
        means = [part.mean() for part in per_token.split([len(result.logprobs) for result in results])]
        return Term(torch.stack(means).sum(), "sequence", weight)

    # A round that feeds one step is on-policy: the old log-probs are these.
    old = attached("old_logprobs") if "old_logprobs" in results[0].sequence.attached else logprobs.detach()
    loss, clipped = clipped_loss(
        logprobs - old, attached("advantages"), settings.clip, settings.clip_high or settings.clip
    )
    terms = {"policy_loss": average(loss, 1.0), "clipped": Term(clipped.sum(), "token")}
    if kl:
        terms["kl"] = average(kl_k3(logprobs, attached("reference_logprobs")), kl)
    return terms


def logprob_gap(results: list[TokenResults]) -> Term:
    """How far the trainer is from the sampler, both with the weights that drew the sample."""
    gaps = []
    for result in results:
        attached = result.sequence.attached
        trainer = attached.get("old_logprobs", result.logprobs.detach())
        gaps.append((trainer - attached["sampler_logprobs"].to(trainer.device)).abs().max())
    return Term(torch.stack(gaps).max(), "max")
