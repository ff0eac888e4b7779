"""Replaces the foreign models and data that a config names with converted copies."""

from collections.abc import Iterable

from burnish.compat.specs import read_spec
from burnish.config.rewards import RewardPart
from burnish.config.schema import Config
from burnish.config.sources import DataSource
from burnish.errors import InputError
from burnish.observe.terminal import note


def adopt(config: Config) -> Config:
    config.model = _model(config.model, may_score=config.method == "reward")
    config.eval.against = config.eval.against and _model(config.eval.against, may_score=config.method == "reward")
    adopt_rewards([*(config.reward or ()), *(config.safety.cost if config.safety else ())])
    if config.critic.model not in ("auto", "policy", "reward", "head"):
        config.critic.model = _model(config.critic.model, may_score=True)
    config.data, config.eval_data = (
        _sources(config.data, config),
        config.eval_data and _sources(config.eval_data, config),
    )
    if not config.data:
        raise InputError("The dataset has no usable record.")
    if config.eval_data:
        config.eval_data = [source.model_copy(update={"weight": None}) for source in config.eval_data]
    if config.ptx:
        config.ptx.data = _sources(config.ptx.data, config)
        if not config.ptx.data:
            note("The dataset has no outputs, so there is no PTX loss.")
            config.ptx = None
    return config


def adopt_rewards(parts: Iterable[RewardPart]) -> None:
    for part in parts:
        if isinstance(part.source, str) and part.source.startswith("model:"):
            part.source = "model:" + _model(part.source.removeprefix("model:"), may_score=True)


def _model(path: str, *, may_score: bool) -> str:
    if (spec := read_spec("cpm9g", path)) is not None:
        from burnish.compat.cpm_model import adopt_cpm_model

        return adopt_cpm_model(spec)
    if not may_score:
        return path
    from burnish.compat.for_score import adopt_score_model

    return adopt_score_model(path)


def _sources(sources: list[DataSource], config: Config) -> list[DataSource]:
    adopted = []
    for source in sources:
        if spec := read_spec("bmtrain", source.path):
            from burnish.compat.cpm_data import adopt_cpm_data

            adopted += adopt_cpm_data(source, spec, config)
        else:
            adopted.append(source)
    return adopted
