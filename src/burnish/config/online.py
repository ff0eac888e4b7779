"""The settings of the RL methods."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from burnish.config.fields import Location, Section, keeping
from burnish.config.sections import Optim, RewardParts, Rollout, Sources

Share = Annotated[float, Field(ge=0, le=1)]

# These fill in what the user left unset.
PPO_DEFAULTS = {"kl": 0.05, "rollout.group_size": 1, "rl.kl_in": "reward", "rl.whiten": True}
PRESETS: dict[str, dict[str, Any]] = {
    "dapo": {"rl.average": "token", "rl.clip_high": 0.28, "rl.refill": 4, "rl.length_penalty": 1.0},
    "dr_grpo": {"rl.scale": False, "rl.average": "constant"},
    "gspo": {"rl.ratio": "sequence", "rl.average": "sequence", "rl.clip": 3e-4, "rl.clip_high": 4e-4},
    "cispo": {"rl.loss": "cispo", "rl.average": "token", "rl.clip_high": 4.0},
    "rloo": {"rl.baseline": "leave_one_out", "rl.scale": False, "rl.average": "constant"},
    "reinforce++": {"rl.baseline": "none", "rl.kl_in": "reward", "rl.whiten": True},
}


class Rl(Section):
    preset: Literal["dapo", "dr_grpo", "gspo", "cispo", "rloo", "reinforce++"] | None = None
    baseline: Literal["group", "leave_one_out", "batch", "none"] = "group"
    scale: bool = True
    scale_eps: PositiveFloat = 1e-6
    whiten: bool = False
    statistics: Literal["step", "round"] = "step"
    average: Literal["token", "sequence", "constant"] = "token"
    loss: Literal["clipped", "cispo"] = "clipped"
    ratio: Literal["token", "sequence"] = "token"
    clip: PositiveFloat = 0.2
    clip_high: PositiveFloat | None = None
    importance_cap: Annotated[float, Field(ge=1)] = 2.0
    kl_in: Literal["loss", "reward"] = "loss"
    kl_clip: PositiveFloat | None = None
    entropy: NonNegativeFloat = 0.0
    truncated: Literal["train", "mask"] = "train"
    truncated_reward: float | None = None
    refill: NonNegativeInt = 0
    length_penalty: NonNegativeFloat = 0.0
    length_buffer: PositiveInt | None = None
    normalize_reward: bool = False
    reward_bias: float = 0.0
    reward_clip: PositiveFloat | None = None

    def check(self, rollout: Rollout, *, has_baseline: bool) -> None:
        if self.refill and rollout.group_size == 1:
            raise ValueError(
                "rl.refill drops groups whose rewards are all equal, so it needs rollout.group_size above 1"
            )
        if self.importance_cap != Rl.model_fields["importance_cap"].default and not rollout.lead:
            raise ValueError(
                "rl.importance_cap corrects samples that producers drew ahead; raise rollout.max_staleness"
            )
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
    weight: PositiveFloat = 1.0
    batch_size: PositiveInt | None = None
    halve: bool = False


class Ppo(Section):
    gamma: Share = 1.0
    lam: Share = 0.95


class Critic(Section):
    model: Annotated[Location, keeping("auto", "policy", "reward", "head")] = "auto"
    weight: PositiveFloat = 1.0
    clip: PositiveFloat | None = None
    head_start: NonNegativeInt = 0
    recompute: bool | None = None
    optim: Optim = Optim()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.model == "head" and self.recompute is not None:
            raise ValueError("a value head shares the policy's layers; use the key recompute")
        return self


class Bspo(Section):
    model: Location | None = None
    threshold: Annotated[float, Field(gt=0, lt=1)] = 1e-4
    value: float = -15.0


class Safety(Section):
    cost: RewardParts
    threshold: float = 0.0
    multiplier: PositiveFloat = 1.0
    max_multiplier: PositiveFloat = 5.0
    lr: NonNegativeFloat = 0.1
    window: PositiveInt = 128
    delay: NonNegativeInt = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.multiplier > self.max_multiplier:
            raise ValueError("multiplier is above max_multiplier")
        return self
