"""The losses of the RL methods. docs/grpo.md and docs/ppo.md have the formulas."""

from collections.abc import Sequence

import torch
from torch import Tensor

from burnish.config.online import Critic, Rl
from burnish.objectives.terms import Term, TokenResults

# exp() of a larger log-ratio overflows, and a zero gradient times infinity is NaN.
_LOG_RATIO_LIMIT = 20.0


def clipped_loss(log_ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Per token: the loss, and whether clipping removed its gradient."""
    ratio = log_ratio.clamp(max=_LOG_RATIO_LIMIT).exp()
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    return torch.where(clipped > plain, clipped, plain), clipped > plain


def cispo_loss(log_ratio: Tensor, logprobs: Tensor, advantages: Tensor, high: float) -> tuple[Tensor, Tensor]:
    """The ratio is only a weight, so a token whose ratio is capped keeps a gradient."""
    ratio = log_ratio.detach().exp()
    return -ratio.clamp(max=1 + high) * advantages * logprobs, ratio > 1 + high


def clipped_value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    error = (values - returns).square()
    if clip is not None:
        error = torch.maximum(error, (values.clamp(old - clip, old + clip) - returns).square())
    return error / 2


def kl_k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    log_ratio = (reference - logprobs).clamp(max=_LOG_RATIO_LIMIT)
    return log_ratio.expm1() - log_ratio


def _attached(results: list[TokenResults], name: str) -> Tensor:
    return torch.cat([result.sequence.attached[name] for result in results])


def _lengths(results: list[TokenResults]) -> list[int]:
    return [result.sequence.num_trained for result in results]


def _average(per_token: Tensor, weight: float, results: list[TokenResults], settings: Rl, longest: int) -> Term:
    if settings.average == "token":
        return Term(per_token.sum(), "token", weight)
    if settings.average == "constant":
        return Term(per_token.sum() / longest, "sequence", weight)
    means = [part.mean() for part in per_token.split(_lengths(results))]
    return Term(torch.stack(means).sum(), "sequence", weight)


def importance_weights(log_ratio: Tensor, lengths: list[int], settings: Rl) -> tuple[Tensor, dict[str, Term]]:
    """Each token's weight, and its metrics. `log_ratio` is the trainer's log-prob less the sampler's."""
    sampler_kl = kl_k3(torch.zeros_like(log_ratio), log_ratio)
    if settings.importance == "sequence":
        log_ratio = torch.cat([part.sum().expand(len(part)) for part in log_ratio.split(lengths)])
    ratio = log_ratio.clamp(max=_LOG_RATIO_LIMIT).exp()
    is_outside = (ratio < settings.importance_floor) | (ratio > settings.importance_cap)
    weights = ratio.clamp(settings.importance_floor, settings.importance_cap)
    if settings.importance_mask:
        weights = weights * ~is_outside
    totals = {"importance": weights.sum(), "capped": is_outside.sum(), "sampler_kl": sampler_kl.sum()}
    return weights, {name: Term(total, "token") for name, total in totals.items()}


def policy_gradient(
    results: list[TokenResults], *, settings: Rl, max_new_tokens: int, sampler_differs: bool = False
) -> dict[str, Term]:
    logprobs = torch.cat([result.logprobs for result in results])
    # A rollout batch that feeds one step is on-policy: the old log-probs are these.
    old = _attached(results, "old_logprobs") if "old_logprobs" in results[0].sequence.attached else logprobs.detach()
    log_ratio, advantages = logprobs - old, _attached(results, "advantages")
    if settings.ratio == "sequence":  # its value is the completion's mean, and its gradient each token's own
        means = [part.mean().expand(len(part)) for part in log_ratio.detach().split(_lengths(results))]
        log_ratio = torch.cat(means) + (logprobs - logprobs.detach())
    correction: dict[str, Term] = {}
    if settings.importance != "none" and (sampler_differs or results[0].sequence.stale):
        from_sampler = old - _attached(results, "sampler_logprobs")
        weights, correction = importance_weights(from_sampler, _lengths(results), settings)
        advantages = advantages * weights
    high = settings.clip_high or settings.clip
    if settings.loss == "cispo":
        loss, clipped = cispo_loss(log_ratio, logprobs, advantages, high)
    else:
        loss, clipped = clipped_loss(log_ratio, advantages, settings.clip, high)
    return {
        "policy_loss": _average(loss, 1.0, results, settings, max_new_tokens),
        "clipped": Term(clipped.sum(), "token"),
        **correction,
    }


def kl_penalty(results: list[TokenResults], weight: float, settings: Rl, max_new_tokens: int) -> Term:
    per_token = kl_k3(torch.cat([result.logprobs for result in results]), _attached(results, "reference_logprobs"))
    return _average(per_token.clamp(max=settings.kl_clip or torch.inf), weight, results, settings, max_new_tokens)


def entropy_bonus(results: list[TokenResults], settings: Rl, max_new_tokens: int) -> Term:
    per_token = torch.cat([result.entropy for result in results])
    return _average(per_token, -settings.entropy, results, settings, max_new_tokens)


def value_losses(
    results: list[TokenResults], names: Sequence[str], critic: Critic, settings: Rl, max_new_tokens: int
) -> dict[str, Term]:
    """`names` has one name for each column of the values."""
    values, terms = torch.cat([result.values for result in results if result.values is not None]), {}
    for name, column in zip(names, values.T, strict=True):
        old, returns = _attached(results, f"old_{name}s"), _attached(results, f"{name}_targets")
        loss = clipped_value_loss(column, old, returns, critic.clip)
        terms[f"{name}_loss"] = _average(loss, critic.weight, results, settings, max_new_tokens)
        terms[name] = Term(column.sum(), "token")
    return terms


def logprob_gap(results: list[TokenResults]) -> Term:
    """How far the trainer is from the sampler, both with the weights that drew the sample."""
    gaps = []
    for result in results:
        attached = result.sequence.attached
        trainer = attached.get("old_logprobs", result.logprobs.detach())
        gaps.append((trainer - attached["sampler_logprobs"]).abs().max())
    return Term(torch.stack(gaps).max(), "max")
