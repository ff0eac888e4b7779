"""The settings of the RL methods."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from burnish.config.fields import Location, Section, keeping
from burnish.config.rewards import RewardParts
from burnish.config.sections import Optim, Rollout
from burnish.config.sources import Sources

Share = Annotated[float, Field(ge=0, le=1)]

# These fill in what the user left unset.
PPO_DEFAULTS = {"kl": 0.05, "rollout.group_size": 1, "rl.kl_in": "reward", "rl.whiten": True}
METHOD_DEFAULTS: dict[str, dict[str, Any]] = {"ppo": PPO_DEFAULTS, "distill": {"rollout.group_size": 1}}
PRESETS: dict[str, dict[str, Any]] = {
    "dapo": {"rl.average": "token", "rl.clip_high": 0.28, "rl.refill": 4, "rl.length_penalty": 1.0},
    "dr_grpo": {"rl.scale": False, "rl.average": "constant"},
    "gspo": {"rl.ratio": "sequence", "rl.average": "sequence", "rl.clip": 3e-4, "rl.clip_high": 4e-4},
    "cispo": {"rl.loss": "cispo", "rl.average": "token", "rl.clip_high": 4.0},
    "rloo": {"rl.baseline": "leave_one_out", "rl.scale": False, "rl.average": "constant"},
    "reinforce++": {"rl.baseline": "none", "rl.kl_in": "reward", "rl.whiten": True},
    "rejection_sampling": {"rl.baseline": "best", "rl.scale": False, "rl.loss": "cispo"},
}


class Rl(Section):
    preset: Literal["dapo", "dr_grpo", "gspo", "cispo", "rloo", "reinforce++", "rejection_sampling"] | None = None
    """Fills in the keys of `rl` that you leave unset."""
    baseline: Literal["group", "leave_one_out", "batch", "none", "best"] = "group"
    """The mean reward to subtract: the group's, its other completions', the step's, or none. `best` keeps the best."""
    scale: bool = True
    """Divides by the standard deviation of what the baseline covers."""
    scale_eps: PositiveFloat = 1e-6
    """Added to that deviation."""
    whiten: bool = False
    """Last of all, brings advantages to mean 0 and deviation 1 over the step's tokens."""
    statistics: Literal["step", "round"] = "step"
    """What the batch baseline, whitening and running statistics cover."""
    average: Literal["token", "sequence", "constant"] = "token"
    """Over the step's tokens; over each sequence, then sequences; or over sequences and `max_new_tokens`."""
    loss: Literal["clipped", "cispo"] = "clipped"
    """`cispo` caps the ratio as a weight, so capped tokens keep their gradient."""
    ratio: Literal["token", "sequence"] = "token"
    """`sequence` takes the geometric mean of a completion's ratios."""
    clip: PositiveFloat = 0.2
    """How far the ratio may fall below 1."""
    clip_high: PositiveFloat | None = None
    """How far the ratio may rise above 1. Unset: `clip`."""
    importance: Literal["token", "sequence", "none"] = "token"
    """Corrects for a sampler that differs from the trainer, by each token's ratio or by a completion's product."""
    importance_cap: Annotated[float, Field(ge=1)] = 2.0
    """The largest importance weight."""
    importance_floor: Share = 0.0
    """The least importance weight."""
    importance_mask: bool = False
    """A weight outside these bounds becomes 0, not the bound."""
    kl_in: Literal["loss", "reward"] = "loss"
    """Whether the KL is a term of the loss, or is taken off the reward."""
    kl_clip: PositiveFloat | None = None
    """Bounds each token's KL loss."""
    entropy: NonNegativeFloat = 0.0
    """The weight of an entropy bonus."""
    truncated: Literal["train", "mask"] = "train"
    """`mask` leaves completions that hit the length limit out of the loss."""
    truncated_reward: float | None = None
    """Replaces the reward of a completion that hits the length limit."""
    refill: NonNegativeInt = 0
    """Dynamic sampling: drops groups whose rewards are all equal, and samples up to this many further batches."""
    length_penalty: NonNegativeFloat = 0.0
    """Taken off the reward at the length limit; it rises linearly over `length_buffer`."""
    length_buffer: PositiveInt | None = None
    """The last tokens before the limit, which are penalised. Unset: a fifth of the completion's limit."""
    normalize_reward: bool = False
    """By the running mean and deviation of all steps so far."""
    reward_bias: float = 0.0
    """Added to the reward."""
    reward_clip: PositiveFloat | None = None
    """Bounds the reward to ± this."""

    def check(self, rollout: Rollout, *, has_baseline: bool) -> None:
        if self.refill and rollout.group_size == 1:
            raise ValueError(
                "rl.refill drops groups whose rewards are all equal, so it needs rollout.group_size above 1"
            )
        has_bounds = self.importance_cap != Rl.model_fields["importance_cap"].default or self.importance_floor
        if self.importance == "none" and (has_bounds or self.importance_mask):
            raise ValueError("rl.importance is none, so there is no weight to bound; remove its cap, floor and mask")
        if self.baseline == "best" and self.whiten:
            raise ValueError("rl.baseline best gives every kept completion one advantage, which rl.whiten would make 0")
        if self.kl_clip and self.kl_in != "loss":
            raise ValueError("rl.kl_clip bounds the KL loss, so it needs rl.kl_in=loss")
        if self.length_buffer and not self.length_penalty:
            raise ValueError("rl.length_buffer needs rl.length_penalty")
        if (self.length_buffer or 0) > rollout.max_new_tokens:
            raise ValueError("rl.length_buffer is above rollout.max_new_tokens")
        if self.loss == "cispo" and self.clip_high and self.clip != Rl.model_fields["clip"].default:
            raise ValueError("rl.loss cispo has only an upper bound; set rl.clip_high and remove rl.clip")
        if self.reward_bias and has_baseline and not self.reward_clip:
            raise ValueError("a baseline or whitening cancels rl.reward_bias; remove it")


class Ptx(Section):
    data: Sources
    """Rows that SFT reads, `text` rows or text files. It repeats as needed."""
    weight: PositiveFloat = 1.0
    """Of its cross-entropy."""
    batch_size: PositiveInt | None = None
    """Records per step. Unset: the run's `batch_size`."""
    halve: bool = False
    """Halves both the RL and the PTX loss."""


class Ppo(Section):
    gamma: Share = 1.0
    """The discount per token."""
    lam: Share = 0.95
    """λ: how far an advantage rests on later rewards rather than on the critic."""


class Critic(Section):
    model: Annotated[Location, keeping("auto", "policy", "reward", "head")] = "auto"
    """What it starts from: `auto`, `policy`, `reward` or a path; or `head`, a linear layer on the policy."""
    weight: PositiveFloat = 1.0
    """Of the value loss."""
    clip: PositiveFloat | None = None
    """How far a value may move from the old one before its loss is clipped."""
    head_start: NonNegativeInt = 0
    """The critic warm-up: steps in which only the critic learns. The policy's schedule starts after them."""
    recompute: bool | None = None
    """As the run's `recompute`, which it follows if unset."""
    optim: Optim = Optim()
    """The critic's own. Its learning rate, if unset, is 1e-5, or 1e-4 for a head or under LoRA."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.model == "head" and self.recompute is not None:
            raise ValueError("a value head shares the policy's layers; use the key recompute")
        return self


class Bspo(Section):
    model: Location | None = None
    """Any model with a language head and the policy's vocabulary. Unset: the ScoreLM in `reward`."""
    threshold: Annotated[float, Field(gt=0, lt=1)] = 1e-4
    """A token with a lower probability is unsupported."""
    value: float = -15.0
    """The critic's target after an unsupported token."""


class Safety(Section):
    cost: RewardParts
    """What gives a completion's cost, such as `model:PATH` of a cost model."""
    threshold: float = 0.0
    """The mean cost to stay under."""
    multiplier: PositiveFloat = 1.0
    """The Lagrange multiplier's first value."""
    max_multiplier: PositiveFloat = 5.0
    """The multiplier's largest value."""
    lr: NonNegativeFloat = 0.1
    """The learning rate of the multiplier's logarithm."""
    window: PositiveInt = 128
    """How many of the latest costs the mean covers."""
    delay: NonNegativeInt = 0
    """Batches before the multiplier moves, after the critic warm-up."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.multiplier > self.max_multiplier:
            raise ValueError("multiplier is above max_multiplier")
        return self
