"""The settings that belong to particular methods."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from burnish.config.fields import Beta, Section, Text, as_list

Method = Literal["pretrain", "sft", "reward", "dpo", "kto", "rrhf", "stable_alignment", "ppo", "grpo", "distill"]

DEFAULT_LRS: dict[Method, float] = {
    **{"pretrain": 3e-4, "sft": 2e-5, "reward": 2e-5, "ppo": 1e-6, "grpo": 1e-6},
    **{"dpo": 2e-6, "kto": 1e-6, "distill": 1e-6, "rrhf": 1e-5, "stable_alignment": 1e-5},
}
LORA_LR_FACTOR = 10
DPO_DEFAULTS: dict[str, dict[str, float]] = {
    **{variant: {"dpo.beta": 0.1} for variant in ("dpo", "ipo", "orpo")},
    "simpo": {"dpo.beta": 2.0, "dpo.margin": 1.0},
}
Candidates = Annotated[int, Field(ge=2)] | None

RL_METHODS = ("ppo", "grpo")
ONLINE_METHODS = (*RL_METHODS, "distill")
METHOD_SECTIONS = ("dpo", "kto", "rrhf", "stable_alignment", "distill")  # each is a method, and its settings' key
# A key that is not listed belongs to every method.
KEY_METHODS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(
        ("reward", "rollout", "eval.samples", "eval.passing", "eval.temperature", "log.samples"),
        ONLINE_METHODS,
    ),
    **dict.fromkeys(("kl", "rl", "ptx", "safety"), RL_METHODS),
    **dict.fromkeys(("tools", "env", "agent", "sandbox"), ONLINE_METHODS),
    "teacher": ("distill",),
    **dict.fromkeys(("rl.preset", "rl.baseline", "rl.scale", "rl.scale_eps"), ("grpo",)),
    **dict.fromkeys(("ppo", "critic", "bspo"), ("ppo",)),
    **dict.fromkeys(("lm_coef", "reward_model"), ("reward",)),
    **{name: (name,) for name in METHOD_SECTIONS},
    **dict.fromkeys(
        ("system_prompt", "chat_template", "template_kwargs", "template_date"),
        tuple(m for m in DEFAULT_LRS if m != "pretrain"),
    ),
    "batch_tokens": tuple(method for method in DEFAULT_LRS if method not in ONLINE_METHODS),
    "overlong": tuple(method for method in DEFAULT_LRS if method not in ("pretrain", *RL_METHODS)),
}
IMPORTANCE_KEYS = ("rl.importance", "rl.importance_cap", "rl.importance_floor", "rl.importance_mask")
LOSS_KEYS = (
    *("rl.clip", "rl.clip_high", "rl.average", "rl.ratio", "rl.loss", *IMPORTANCE_KEYS),
    *("kto.beta", "kto.desirable_weight", "kto.undesirable_weight"),
    *("dpo", "stable_alignment", "rrhf.length_penalty", "rrhf.weight"),
    *("reward_model.loss", "reward_model.regularization"),
)


class Lora(Section):
    """What is left unset comes from the adapter that the run starts from, or else from the defaults."""

    rank: PositiveInt | None = None
    """Of the update. Unset: the starting adapter's, else 16."""
    alpha: PositiveFloat | None = None
    """Scales the update by alpha / rank. Unset: the starting adapter's, else twice the rank."""
    dropout: Beta = 0.0
    """On the adapter's input, in the training pass only."""
    targets: Annotated[list[Text], BeforeValidator(as_list), Field(min_length=1)] | None = None
    """Names of layers, such as `[q_proj, v_proj]`, or `experts`. Unset: the starting adapter's, else `all-linear`."""
    save_base: bool = False
    """Also writes the base model, to `base/`."""


class RewardModel(Section):
    kind: Literal["reward", "cost"] = "reward"
    """`cost` ranks the less safe completion higher, and gives an unsafe one a positive score."""
    loss: Literal["sequence", "token"] = "sequence"
    """Compares the last scores, or those of every position from the first that differs."""
    regularization: NonNegativeFloat = 0.0
    """The weight of the scores' squares."""
    normalizer: Literal["none", "running", "moving_average"] = "none"
    """Tracks the scores' mean and sample variance, once per step."""
    momentum: Beta = 0.9
    """The moving average's weight on its old value."""
    normalize: Literal["scoring", "training", "never"] = "scoring"
    """When the normaliser applies. `training` adds the loss, with the statistics before the step."""
    freeze_backbone: bool = False
    """Trains only the heads."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.momentum != RewardModel.model_fields["momentum"].default and self.normalizer != "moving_average":
            raise ValueError("momentum needs normalizer moving_average")
        if self.normalize != "scoring" and self.normalizer == "none":
            raise ValueError("normalize needs a normalizer")
        return self


class Dpo(Section):
    variant: Literal["dpo", "ipo", "simpo", "orpo"] = "dpo"
    """The loss."""
    beta: PositiveFloat | None = None
    """β in the loss. Unset: 0.1, or 2 for `simpo`."""
    margin: NonNegativeFloat | None = None
    """The gap that `simpo` aims for. Unset: 1."""
    sft_weight: NonNegativeFloat = 0.0
    """The weight of the best completions' token-mean cross-entropy."""
    candidates: Candidates = None
    """Takes a row's first so many completions. Unset: all."""

    @model_validator(mode="after")
    def _fill_defaults(self) -> Self:
        if self.margin is not None and self.variant != "simpo":
            raise ValueError("margin belongs to the variant simpo")
        defaults = {key.removeprefix("dpo."): value for key, value in DPO_DEFAULTS[self.variant].items()}
        self._fill({name: value for name, value in defaults.items() if getattr(self, name) is None})
        return self


class Kto(Section):
    beta: PositiveFloat = 0.1
    """β in the loss."""
    desirable_weight: PositiveFloat = 1.0
    """Of a desirable completion's loss."""
    undesirable_weight: PositiveFloat = 1.0
    """Of an undesirable completion's loss."""
    baseline: bool = True
    """Estimates the KL to the reference from the step's mismatched pairs. `false` takes 0, which is APO-zero."""


class Distill(Section):
    beta: Annotated[float, Field(ge=0, le=1)] = 1.0
    """0 is KL(teacher, student), 1 the reverse, and between them the generalised Jensen-Shannon divergence."""
    temperature: PositiveFloat | None = None
    """Of both models' softmax. Unset: that of sampling, or 1 where nothing is sampled."""
    on_policy: bool = False
    """The student samples on rows with a reply too, as it does with `reward`, `tools`, `env` or `agent`."""


class Rrhf(Section):
    length_penalty: NonNegativeFloat = 1.0
    """The power of a completion's length by which its log-prob is divided."""
    weight: NonNegativeFloat = 1.0
    """Of the ranking loss."""
    candidates: Candidates = None
    """Takes a row's first so many completions. Unset: all."""


class StableAlignment(Section):
    margin: NonNegativeFloat = 1.0
    """The gap in cross-entropy to aim for, per unit of score."""
    weight: NonNegativeFloat = 0.5
    """Of the hinges."""
    candidates: Candidates = None
    """Takes a row's first so many completions. Unset: all."""
