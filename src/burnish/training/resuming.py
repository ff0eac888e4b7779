"""Which settings a resumed run may change, and which it keeps when they are left out."""

from operator import attrgetter
from typing import Any

from burnish.config.functions import IN_MEMORY
from burnish.config.loading import flatten
from burnish.config.methods import KEY_METHODS
from burnish.config.schema import Config
from burnish.config.sections import Checkpoint, Eval, Log
from burnish.errors import InputError
from burnish.observe.logs import to_json
from burnish.observe.terminal import logger
from burnish.store.result import config_of_run

_EVALUATION = ("eval_data", *(f"eval.{key}" for key in Eval.model_fields if key != "split"))
# These change how long or how visibly a run goes on, not what it computes. Left out, they keep their stored values.
_HELD = (
    *("steps", "epochs", "save_precision", "lora.save_base", "forward", "tf32", "recompute", "critic.recompute"),
    *("rollout.concurrency", "rollout.tool_timeout"),
    *("optim.loss_scale", "critic.optim.loss_scale", "columns", *_EVALUATION),
    *(f"checkpoint.{key}" for key in Checkpoint.model_fields),
    *(f"log.{key}" for key in Log.model_fields),
)
# These are for one start on one machine, so leaving them out asks for their defaults.
_OF_ONE_START = (
    *("output", "format", "save", "trust_remote_code", "device", "parallel", "cluster"),
    *(f"sandbox.{key}" for key in ("isolation", "url", "token_env", "concurrency")),
    *(f"rollout.{key}" for key in ("workers", "tensor", "timeout", "python", "gpu_share", "allow_long")),
)
_AUTOMATIC = ("micro_tokens", "rollout.cache_tokens", "precision")
_BY_CONTENT = ("data", "ptx.data")  # the rows are compared instead, so that a file may move
HARMLESS = (*_HELD, *_OF_ONE_START, *_AUTOMATIC, *_BY_CONTENT)

PROMPTING = ("system_prompt", "template_kwargs", "rollout.stop", "rollout.eos_ids")
_WANDB = ("log.project", "log.name", "log.group")


def with_stored_settings(config: Config, saved: Config, *, took_from_run: bool) -> Config:
    """Fills in the stored settings that `config` leaves out. A model from another run brought its prompting."""
    config, held = _take(saved, config, [*_HELD, "overlong", *(PROMPTING if took_from_run else ())])
    if held:
        logger.info(f"The run keeps its stored {held}.")
    return config


def prompted_as(config: Config, model: str) -> Config:
    """A run's model is prompted as it was trained, except where `config` says otherwise."""
    if saved := config_of_run(model):
        config, taken = _take(saved, config, list(PROMPTING))
        if taken:
            logger.info(f"From the run of {model} come {taken}.")
    return config


def _take(saved: Config, config: Config, keys: list[str]) -> tuple[Config, str]:
    """Also returns the settings that changed, as they are written in a command."""
    stored, taken = flatten(saved.as_dict()), []
    for key in keys:
        section, _, name = key.rpartition(".")
        before, now = (attrgetter(section)(side) if section else side for side in (saved, config))
        if before and now and _can_take(key, saved, config) and getattr(before, name) != getattr(now, name):
            config = config.updated({key: getattr(before, name)})
            if getattr(before, name) is not None:
                taken.append(f"{key}={to_json(stored[key]):.80}" if key in stored else key)
    return config, ", ".join(taken)


def _can_take(key: str, saved: Config, config: Config) -> bool:
    methods = KEY_METHODS.get(key) or KEY_METHODS.get(key.partition(".")[0])
    if config.was_given(key) or (methods and not {saved.method, config.method} <= set(methods)):
        return False
    if key in ("steps", "epochs"):
        return not config.was_given("steps") and not config.was_given("epochs")
    if key == "eval_data":
        named = [value for source in saved.eval_data or () for value in (source.path, source.layout)]
        return not config.eval.split and not any(str(name).startswith(IN_MEMORY) for name in named)
    if key in _EVALUATION:
        return config.evaluates
    return key not in _WANDB or "wandb" in config.log.trackers


def with_earlier_choices(config: Config, saved: Config) -> Config:
    """What the run's first plan chose. The budgets hold only for as many ranks as they were chosen for."""
    same_ranks = (config.parallel.tensor, config.parallel.ranks) == (saved.parallel.tensor, saved.parallel.ranks)
    keys = ["precision", "reward", "template_date", *(("micro_tokens", "rollout.cache_tokens") if same_ranks else ())]
    is_open = config.parallel.shard == "none" and not config.was_given("parallel.shard")
    if is_open and same_ranks and config.parallel.data == saved.parallel.data > 1:
        config = config.updated({"parallel.shard": saved.parallel.shard})
    return config.updated({key: attrgetter(key)(saved) for key in keys if attrgetter(key)(config) in (None, "auto")})


def refuse_changes(saved: Config, config: Config) -> None:
    before, now = _settings(saved), _settings(config)
    changed = [
        f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"
        for key in before | now
        if before.get(key) != now.get(key) and not any(f"{key}.".startswith(f"{name}.") for name in HARMLESS)
    ]
    if changed:
        raise InputError(
            f"{config.output} holds a run with other settings: {'; '.join(changed[:5])}. "
            "Restore them to resume, choose another output, or start again with afresh=true."
        )


def _settings(config: Config) -> dict[str, Any]:
    changes: dict[str, Any] = {"reward": config.reward and [part.lasting() for part in config.reward]}
    if config.safety:
        changes["safety.cost"] = [part.lasting() for part in config.safety.cost]
    return flatten(config.updated(changes).as_dict())
