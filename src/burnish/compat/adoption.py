"""Replaces the foreign models and data that a config names with converted copies."""

from collections.abc import Iterable
from functools import partial

from burnish.compat.specs import AS_RENDERED, OWN_TEMPLATE_OR_NONE, read_spec
from burnish.config.rewards import RewardPart
from burnish.config.schema import Config
from burnish.config.sources import DataSource
from burnish.errors import InputError
from burnish.observe.terminal import note


def adopt(config: Config) -> Config:
    named = config.model
    own = partial(_model, may_score=config.method == "reward", needs_tokenizer=not config.tokenizer)
    config.model, config.eval.against = own(config.model), config.eval.against and own(config.eval.against)
    if config.chat_template in (OWN_TEMPLATE_OR_NONE, AS_RENDERED):
        from burnish.compat.paddle_templates import choose_template

        config.chat_template = choose_template(config)
    adopt_rewards([*(config.reward or ()), *(config.safety.cost if config.safety else ())])
    if config.critic.model not in ("auto", "policy", "reward", "head"):
        # A critic with the policy's own path takes the policy's tokenizer.
        config.critic.model = config.model if config.critic.model == named else _model(config.critic.model)
    if config.bspo and config.bspo.model:
        config.bspo.model = _model(config.bspo.model, may_score=False)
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
            part.source = "model:" + _model(part.source.removeprefix("model:"))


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
