"""The names of the metrics that Burnish logs itself. A user's metric of such a name gets a prefix."""

_OPTIMIZER = ("lr", "grad_norm", "loss_scale")
LOOP_METRICS = frozenset(
    {"step", "seconds", "skipped", "tokens", "computed_tokens", "records", "data"}
    | {prefix + name for prefix in ("", "critic_", "cost_critic_") for name in _OPTIMIZER}
)
_SAMPLING_METRICS = frozenset(
    {"reward", "reward_low", "reward_high", "cost", "unsafe", "no_answer", "timed_out", "failed", "resampled"}
    | {"completion_tokens", "completion_length", "truncated", "surprise", "temperature", "logprob_gap", "staleness"}
    | {"turns", "tool_calls", "tool_errors", "prefill_tokens"}
    | {"flat_groups", "sampled_groups", "kept_groups", "answer_kl", "multiplier", "unsupported", "ptx_loss"}
    | {"value", "value_loss", "cost_value", "cost_value_loss", "difference", "difference_low", "difference_high"}
)
_POLICY_TERMS = frozenset(
    {"loss", "policy_loss", "clipped", "kl", "entropy", "balance_loss", "importance", "capped", "sampler_kl"}
)


def is_rl_metric(name: str) -> bool:
    """Whether an RL run logs it whatever the objective."""
    families = ("reward/", "cost/", "pass@", "against/", "expert_load")
    return name in LOOP_METRICS or name in _SAMPLING_METRICS or name.startswith(families)


def logged_name(name: str) -> str:
    """Of a reward function's own metric."""
    return f"logged/{name}" if is_rl_metric(name) or name in _POLICY_TERMS else name
