"""`burnish eval`: one model's metrics, or two models' and their difference."""

import hashlib
import os
from functools import partial
from pathlib import Path
from typing import Any

from burnish.algorithms import algorithm_of
from burnish.algorithms.interface import Setup
from burnish.algorithms.models import policy_spec
from burnish.config.schema import Config
from burnish.errors import InputError
from burnish.model.info import ModelInfo, model_folder, read_model_info
from burnish.model.score_card import ScoreCard
from burnish.objectives.estimates import normal_interval
from burnish.observe.logs import to_line
from burnish.observe.terminal import logger, muted
from burnish.observe.trace import Trace
from burnish.store.files import write_text
from burnish.store.record import saved_config
from burnish.store.result import read_record, run_of
from burnish.training.batches import Evaluation
from burnish.training.inputs import Inputs, with_results
from burnish.training.job import Job
from burnish.training.loaded import LoadedJob
from burnish.training.origin import evaluation_label, has_private_data
from burnish.training.ranks import on_ranks
from burnish.training.resuming import prompted_as


def run_evaluation(config: Config) -> dict[str, Any]:
    """With `eval.against`, also that model's metrics, and the difference in the main one."""
    config = config.updated({"data": config.eval_data or config.data, "eval_data": None})
    against = config.eval.against
    if "reference" in algorithm_of(config.method).models(Setup(config, _info(config, config.model), 0, None, False)):
        config = config.updated({"eval.against": _reference(config)})
        against = None
    ours = prompted_as(config, config.model)
    if not against:
        return _evaluate(ours).metrics
    # A model that is no run is given the same prompts.
    other = prompted_as(config, against if run_of(against) else config.model)
    other = other.updated({"model": against, "revision": None, "tokenizer": None, "from_scratch": False})
    _info(other, against)  # a wrong name fails before the first evaluation
    return _compared(_evaluate(ours), _evaluate(other))


def _info(config: Config, model: str) -> ModelInfo:
    with muted():  # the job reads it again
        revision = config.revision if model == config.model else None
        return read_model_info(policy_spec(config.updated({"model": model, "revision": revision})))


def _reference(config: Config) -> str:
    """Figures such as DPO's compare the model with the one that it started from."""
    if against := config.eval.against:
        ours, theirs = _info(config, config.model), _info(config, against)
        if not theirs.tokenizer.get_vocab().items() <= ours.tokenizer.get_vocab().items():
            raise InputError(f"eval.against: {against} is the reference, but its vocabulary is not the model's.")
        return against
    run = run_of(config.model)
    saved = saved_config(run) if run else None
    if run and saved and not saved.from_scratch:
        logger.info(f"The reference is the model that the run started from: {saved.model}.")
        return Inputs(run).starting_model(saved.model_at_revision, read_record(run))
    if (info := _info(config, config.model)).adapter:
        logger.info(f"The reference is the adapter's base: {info.path}.")
        return info.path
    raise InputError(
        f"{config.method} compares a model with the one that it started from, and {config.model} names none. "
        "Name it with eval.against=MODEL, or evaluate the run itself. method=rrhf needs no reference."
    )


def _evaluate(config: Config) -> Evaluation:
    card = ScoreCard.read(model_folder(config.model_at_revision)) if config.method == "reward" else None
    if card:  # as `score` would run it
        unset = [key for key in ("chat_template", "system_prompt", "template_kwargs") if not config.is_set(key)]
        config = config.updated({"reward_model.kind": card.kind, **{key: getattr(card, key) for key in unset}})
    result = on_ranks(_evaluate_here, partial(Job, training=False), with_results(config))
    if result.samples and config.log.samples and os.environ.get("RANK", "0") == "0":
        _save_samples(result, config)
    return result


def _save_samples(result: Evaluation, config: Config) -> None:
    """Named by its content, so that no evaluation replaces another's samples."""
    text = "".join(map(to_line, result.samples))
    has_folder = "output" in config.model_fields_set  # by the command, its config or the run that it names
    folder = Path(config.output if has_folder else "runs/eval").absolute()
    file = folder / f"eval_samples-{hashlib.sha256(text.encode()).hexdigest()[:8]}.jsonl"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_text(file, text, private=has_private_data(config))
        logger.info(f"The samples are in {file}.")
    except OSError as error:  # the figures are still worth having
        logger.warning(f"the samples cannot be saved in {folder}: {error.strerror}. Name another folder with output.")


def _evaluate_here(job: Job) -> Evaluation:
    label = evaluation_label(job.config, job.data.fingerprint)
    logger.info(f"Evaluating {job.config.model} by {job.config.method} on {label['data']}.")
    result = LoadedJob(job, Trace()).batches.evaluate(0)
    result.metrics |= label
    return result


def _compared(ours: Evaluation, theirs: Evaluation) -> dict[str, Any]:
    paired = [value - theirs.by_prompt[place] for place, value in ours.by_prompt.items() if place in theirs.by_prompt]
    main = next(name for name in ("reward", "accuracy", "loss") if name in ours.metrics)
    difference = sum(paired) / len(paired) if paired else ours.metrics[main] - theirs.metrics[main]
    if len(paired) < len(ours.by_prompt) or ours.metrics["records"] != theirs.metrics["records"]:
        logger.warning(
            "the models were not scored on all the same rows. Only rewards are compared on those they share."
        )
    bounds = dict(zip(("difference_low", "difference_high"), normal_interval(paired) or (), strict=False))
    against = {f"against/{name}": value for name, value in theirs.metrics.items()}
    return {**ours.metrics, **against, "difference": difference, **bounds}
