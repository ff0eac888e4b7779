"""What the commands that only sample share: their keys, and a model or a run's result as a sampler."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from burnish.compat.adoption import adopt
from burnish.config.loading import flatten, load_config, parse_overrides
from burnish.config.schema import Config
from burnish.errors import InputError, suggest
from burnish.store.result import config_of_run

if TYPE_CHECKING:
    from burnish.sampling.sampler import Sampler

KEYS = (
    *("system_prompt", "chat_template", "template_kwargs", "max_length"),
    *("device", "precision", "forward", "trust_remote_code", "revision", "quantize"),
    *(f"rollout.{key}" for key in ("max_new_tokens", "min_new_tokens", "stop", "eos_ids", "cache_tokens")),
    *(f"rollout.{key}" for key in ("temperature", "top_p", "top_k", "repetition_penalty")),
)


def is_among(key: str, keys: Sequence[str]) -> bool:
    return any(f"{key}.".startswith(f"{known}.") for known in keys)


def refuse_other_keys(command: str, given: Mapping[str, Any], keys: Sequence[str]) -> None:
    for key in flatten(given):
        if not is_among(key, keys):
            raise InputError(f"{command} takes no key '{key}'. {suggest(key, keys)}")


def sampling_config(
    command: str, keys: Sequence[str], model: str, settings: list[str], defaults: Mapping[str, Any]
) -> Config:
    refuse_other_keys(command, parse_overrides(settings), keys)
    values = {"model": model, "data": "none", "rollout.group_size": 1, **defaults}
    if saved := config_of_run(model):  # a run's model is prompted as it was trained
        values |= {"system_prompt": saved.system_prompt, "template_kwargs": saved.template_kwargs}
        values |= {"rollout.stop": saved.rollout.stop, "rollout.eos_ids": saved.rollout.eos_ids}
    return adopt(load_config(values, settings, training=False))


def load_sampler(config: Config) -> "Sampler":
    from burnish.algorithms.models import policy_spec
    from burnish.data.template import Template
    from burnish.model.hardware import choose_hardware
    from burnish.model.info import read_model_info
    from burnish.model.loading import load_model
    from burnish.model.memory import MemoryEstimate
    from burnish.sampling.sampler import Sampler

    info, hardware = read_model_info(policy_spec(config).frozen()), choose_hardware(config.device, config.precision)
    template = Template(info.tokenizer, config.prompting, info.eos_ids)
    memory = MemoryEstimate.of(info, hardware, config.parallel, samples=True)
    model = load_model(info, hardware, info.max_length)
    return Sampler(model, template, config.rollout.cache_tokens or memory.cache_tokens())
