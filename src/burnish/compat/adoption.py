"""Replaces the foreign models and data that a config names with converted copies."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from burnish.compat.specs import AS_RENDERED, OWN_TEMPLATE_OR_NONE, read_spec
from burnish.config.rewards import RewardPart
from burnish.config.schema import Config
from burnish.config.sources import DataSource
from burnish.errors import InputError
from burnish.observe.terminal import logger


def adopt(config: Config) -> Config:
    config = config.updated(_models(config))
    if config.chat_template in (OWN_TEMPLATE_OR_NONE, AS_RENDERED):
        from burnish.compat.paddle_templates import choose_template

        config = config.updated({"chat_template": choose_template(config)})
    changes: dict[str, Any] = {"data": _sources(config.data, config)}
    if not changes["data"]:
        raise InputError("The dataset has no usable record.")
    if config.eval_data:
        changes["eval_data"] = [source.updated({"weight": None}) for source in _sources(config.eval_data, config)]
    if config.ptx and (sources := _sources(config.ptx.data, config)):
        changes["ptx.data"] = sources
    elif config.ptx:
        logger.info("The dataset has no outputs, so there is no PTX loss.")
        changes["ptx"] = None
    return config.updated(changes)


def _models(config: Config) -> dict[str, Any]:
    as_policy = partial(_model, may_score=config.method == "reward", needs_tokenizer=not config.tokenizer)
    changes: dict[str, Any] = {"model": as_policy(config.model)}
    if config.eval.against:
        changes["eval.against"] = as_policy(config.eval.against)
    if config.reward:
        changes["reward"] = adopt_rewards(config.reward)
    if config.safety:
        changes["safety.cost"] = adopt_rewards(config.safety.cost)
    if (critic := config.critic.model) not in ("auto", "policy", "reward", "head"):
        # A critic with the policy's own path takes the policy's tokenizer.
        changes["critic.model"] = changes["model"] if critic == config.model else _model(critic)
    if config.bspo and config.bspo.model:
        changes["bspo.model"] = _model(config.bspo.model, may_score=False)
    return changes


def adopt_rewards(parts: Iterable[RewardPart]) -> list[RewardPart]:
    return [
        part.updated({"source": "model:" + _model(part.source.removeprefix("model:"))})
        if isinstance(part.source, str) and part.source.startswith("model:")
        else part
        for part in parts
    ]


def _model(path: str, *, may_score: bool = True, needs_tokenizer: bool = True) -> str:
    if (spec := read_spec("cpm9g", path)) is not None:
        from burnish.compat.cpm_model import adopt_cpm_model

        return adopt_cpm_model(spec)
    from burnish.compat.for_score import adopt_score_model
    from burnish.compat.paddle_model import adopt_paddle_model

    return adopt_paddle_model(adopt_score_model(path) if may_score else path, needs_tokenizer=needs_tokenizer)


def _sources(sources: list[DataSource], config: Config) -> list[DataSource]:
    adopted = []
    for source in sources:
        if spec := read_spec("bmtrain", source.path):
            from burnish.compat.cpm_data import adopt_cpm_data

            adopted += adopt_cpm_data(source, spec, config)
        else:
            adopted.append(source)
    return adopted
