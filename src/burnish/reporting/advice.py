"""Plain warnings about a run that is going wrong, each with the setting to change."""

import statistics
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from burnish.config.methods import RL_METHODS
from burnish.config.schema import Config
from burnish.data.errors import REPEATED_PROMPT
from burnish.reporting.remedies import either

WINDOW = 10  # steps; one bad step is noise

_NEW_RUN = " That takes a new output, with model= this run's last checkpoint."

Metrics = Mapping[str, Any]


class Advisor:
    """Compares the latest steps with the first. Each kind of warning is given once."""

    def __init__(self, config: Config, earlier: Sequence[Metrics] = (), given: Sequence[str] = ()) -> None:
        self._config, self._given = config, set(given)
        self._first, self._latest = list(earlier[:WINDOW]), deque(earlier[-WINDOW:], WINDOW)

    def review(self, metrics: Metrics, samples: Sequence[Metrics]) -> dict[str, str]:
        """New warnings, by kind."""
        self._first += [metrics] * (len(self._first) < WINDOW)
        self._latest.append(metrics)
        # A run keeps its settings, except for where and how exactly it computes.
        found = {
            kind: text + _NEW_RUN * (kind not in ("gap", "failed", "tools"))
            for kind, text in self._findings(metrics, samples)
            if kind not in self._given
        }
        self._given |= found.keys()
        return found

    def _findings(self, metrics: Metrics, samples: Sequence[Metrics]) -> Iterator[tuple[str, str]]:
        config, gap = self._config, metrics.get("logprob_gap") or 0
        if gap > (0.01 if config.precision == "fp32" and not config.tf32 else 2):
            remedies = {
                "precision=fp32": config.precision != "fp32",
                "tf32=false": config.tf32,
                "rollout.engine=builtin": config.rollout.engine == "vllm",
                "forward=plain": config.forward != "plain",
            }
            remedy = f" Try {either(remedies)}." if either(remedies) else ""
            yield "gap", f"The sampler's log-probs are {gap:.2g} from the trainer's.{remedy}"
        if len(self._latest) < WINDOW or config.rollout.engine == "dummy":
            return
        before, now = partial(_mean, self._first), partial(_mean, self._latest)
        if config.compares_within_groups and not config.rl.refill and now("flat_groups") > 0.7:
            problem = f"In {now('flat_groups'):.0%} of groups all rewards are equal, so they teach nothing."
            remedy = "Raise rollout.group_size or rollout.temperature, set rl.refill"
            yield "flat", f"{problem} {remedy}, or change the prompts' difficulty."
        if now("truncated") > 0.5 and config.rollout.min_new_tokens < config.rollout.max_new_tokens:
            problem = "completions hit the length limit. Raise rollout.max_new_tokens."
            if config.interaction:
                problem = "episodes run out of turns or length. Raise rollout.max_turns or max_length."
            yield "truncated", f"{now('truncated'):.0%} of {problem}"
        if now("tool_errors") > 0.5 * now("tool_calls"):
            remedy = "samples.jsonl has the errors. If the calls are malformed, teach their form by SFT first."
            yield "tools", f"{now('tool_errors') / now('tool_calls'):.0%} of tool calls fail. {remedy}"
        if config.method in RL_METHODS and now("surprise") < 0.1 * before("surprise"):
            change = f"from {before('surprise'):.2g} to {now('surprise'):.2g} nats per token"
            yield "entropy", f"Entropy has collapsed, {change}. Lower optim.lr, or raise kl or rl.entropy."
        per_token = max(now("kl"), now("answer_kl") / max(1, now("completion_length")))
        if per_token > 0.5:
            remedy = "Raise kl, or lower optim.lr."
            yield "kl", f"The KL to the first model has grown to {per_token:.2g} nats per token. {remedy}"
        grown = now("completion_length") > 1.5 * before("completion_length") and now("reward") > before("reward")
        if grown and _follows_length(samples):
            remedy = f"Check the reward, or {'raise' if config.rl.length_penalty else 'set'} rl.length_penalty."
            yield "length", f"Reward is rising with the completions' length alone. {remedy}"
        if now("failed") >= 1:
            remedy = "samples.jsonl has the errors; raise reward.timeout if they are time-outs."
            yield "failed", f"Scoring fails for {now('failed'):.3g} samples per step. {remedy}"


def dropped_rows(kept: int, dropped: Mapping[str, int]) -> dict[str, str]:
    """Repeats are dropped on request."""
    reasons = {reason: count for reason, count in dropped.items() if reason != REPEATED_PROMPT}
    if (total := sum(reasons.values())) <= 0.1 * (kept + total):
        return {}
    reason = max(reasons, key=reasons.__getitem__)
    remedy = "Raise that limit." if "=" in reason else "burnish check lists every reason."
    return {"dropped": f"{total / (kept + total):.0%} of the rows are dropped, most for {reason}. {remedy}"}


def _mean(steps: Sequence[Metrics], name: str) -> float:
    return statistics.fmean([step[name] for step in steps if step.get(name) is not None] or [0])


def _follows_length(samples: Sequence[Metrics]) -> bool:
    pairs = [(sample["tokens"], sample["reward"]) for sample in samples if sample["reward"] is not None]
    try:
        return statistics.correlation([pair[0] for pair in pairs], [pair[1] for pair in pairs]) > 0.8
    except statistics.StatisticsError:  # too few, or all alike
        return False
