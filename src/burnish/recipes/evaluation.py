"""`burnish eval`: one model's metrics, or two models' and their difference."""

from functools import partial
from typing import Any

from burnish.config.schema import Config
from burnish.errors import InputError
from burnish.model.info import read_model_info
from burnish.objectives.estimates import normal_interval
from burnish.observe.terminal import note
from burnish.recipes.base import Recipe
from burnish.recipes.jobs import build_recipe
from burnish.recipes.ranks import on_ranks
from burnish.store.record import saved_config
from burnish.store.result import read_record, run_of
from burnish.training.inputs import Inputs, with_results
from burnish.training.method import Evaluation
from burnish.training.origin import evaluation_label
from burnish.training.resuming import take_prompting


def run_evaluation(config: Config) -> dict[str, Any]:
    """With `eval.against`, also that model's metrics, and the difference in the main one."""
    config = config.model_copy(update={"data": config.eval_data or config.data, "eval_data": None})
    against = config.eval.against
    if config.method == "dpo" and config.dpo.variant in ("dpo", "ipo"):
        config.eval = config.eval.model_copy(update={"against": _reference(config)})
        against = None
    ours = _prompted_as(config, config.model)
    if not against:
        return _evaluate(ours).metrics
    # A model that is no run is given the same prompts.
    other = _prompted_as(config, against if run_of(against) else config.model)
    other = other.model_copy(update={"model": against, "tokenizer": None, "from_scratch": False})
    read_model_info(other)  # a wrong name fails before the first evaluation
    return _compared(_evaluate(ours), _evaluate(other))


def _prompted_as(config: Config, model: str) -> Config:
    config = config.model_copy(update={"rollout": config.rollout.model_copy()})
    take_prompting(config, model)
    return config


def _reference(config: Config) -> str:
    """DPO's figures compare the model with the one that it started from."""
    if against := config.eval.against:
        ours, theirs = read_model_info(config), read_model_info(config.model_copy(update={"model": against}))
        if not theirs.tokenizer.get_vocab().items() <= ours.tokenizer.get_vocab().items():
            raise InputError(f"eval.against: {against} is DPO's reference, but its vocabulary is not the model's.")
        return against
    run = run_of(config.model)
    saved = saved_config(run) if run else None
    if run and saved and not saved.from_scratch:
        note(f"The reference is the model that the run started from: {saved.model}.")
        return Inputs(run).starting_model(saved.model, read_record(run))
    if (info := read_model_info(config)).adapter:
        note(f"The reference is the adapter's base: {info.path}.")
        return info.path
    raise InputError(
        f"DPO's figures compare a model with the one that it started from, and {config.model} names none. "
        "Name it with eval.against=MODEL, or evaluate the run itself. method=rrhf ranks answers without a reference."
    )


def _evaluate(config: Config) -> Evaluation:
    return on_ranks(_evaluate_here, partial(build_recipe, training=False), with_results(config))


def _evaluate_here(recipe: Recipe[Any]) -> Evaluation:
    label = evaluation_label(recipe.config, recipe.data.fingerprint)
    note(f"Evaluating {recipe.config.model} by {recipe.config.method} on {label['data']}.")
    recipe.load(None)
    result = recipe.evaluate()
    result.metrics |= label
    return result


def _compared(ours: Evaluation, theirs: Evaluation) -> dict[str, Any]:
    paired = [value - theirs.by_prompt[place] for place, value in ours.by_prompt.items() if place in theirs.by_prompt]
    main = next(name for name in ("reward", "accuracy", "loss") if name in ours.metrics)
    difference = sum(paired) / len(paired) if paired else ours.metrics[main] - theirs.metrics[main]
    if len(paired) < len(ours.by_prompt) or ours.metrics["records"] != theirs.metrics["records"]:
        note("Warning: the models were not scored on all the same rows. Only rewards are compared on those they share.")
    bounds = dict(zip(("difference_low", "difference_high"), normal_interval(paired) or (), strict=False))
    against = {f"against/{name}": value for name, value in theirs.metrics.items()}
    return {**ours.metrics, **against, "difference": difference, **bounds}
