"""`burnish chat`."""

import sys
from collections.abc import Iterator

from burnish.compat.adoption import adopt
from burnish.config.loading import flatten, load_config, parse_overrides
from burnish.config.schema import Config
from burnish.errors import InputError, suggest
from burnish.observe.terminal import logger, printable
from burnish.store.result import config_of_run

_KEYS = (
    *("system_prompt", "chat_template", "template_kwargs", "max_length", "seed"),
    *("device", "precision", "forward", "trust_remote_code"),
    *(f"rollout.{key}" for key in ("max_new_tokens", "min_new_tokens", "stop", "eos_ids")),
    *(f"rollout.{key}" for key in ("temperature", "top_p", "top_k", "repetition_penalty")),
)


def run_chat(name: str, settings: list[str]) -> None:
    config = _chat_config(name, settings)

    from burnish.algorithms.models import policy_spec
    from burnish.data.errors import RowError
    from burnish.data.live_chat import LiveChat
    from burnish.data.template import Template
    from burnish.model.hardware import choose_hardware
    from burnish.model.info import read_model_info
    from burnish.model.loading import load_model
    from burnish.sampling.sampler import Sampler

    info = read_model_info(policy_spec(config).frozen())
    template = Template(info.tokenizer, config.prompting, info.eos_ids)
    model = load_model(info, choose_hardware(config.device, config.precision), info.max_length)
    sampler = Sampler(model, template, info.max_length)
    room = max(info.max_length // 2, info.max_length - config.rollout.max_new_tokens)
    conversation = LiveChat(template, room, info.max_length)
    for turn, line in enumerate(_lines()):
        try:
            ids = conversation.ask(line)
        except RowError as error:
            logger.info(f"That message is left out: {error}.")
            continue
        [sample] = sampler.complete([ids], config.rollout, (config.seed, turn))
        conversation.answer(sample.text.strip(), sample.ids)
        print(printable(sample.text.strip()), flush=True)


def _chat_config(name: str, settings: list[str]) -> Config:
    for key in flatten(parse_overrides(settings)):
        if key not in _KEYS and not key.startswith("template_kwargs."):
            raise InputError(f"chat takes no key '{key}'. {suggest(key, _KEYS)}")
    values = {"model": name, "data": "none", "rollout.group_size": 1, "rollout.temperature": 0.7}
    if saved := config_of_run(name):  # a run's model is prompted as it was trained
        values |= {"system_prompt": saved.system_prompt, "template_kwargs": saved.template_kwargs}
        values |= {"rollout.stop": saved.rollout.stop, "rollout.eos_ids": saved.rollout.eos_ids}
    return adopt(load_config(values, settings, training=False))


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        logger.info("Type a message. Ctrl-D ends the chat.")
    while True:
        if interactive:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()
