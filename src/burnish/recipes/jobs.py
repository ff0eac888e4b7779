"""Training and evaluation, from a checked config."""

import errno
import shutil
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from burnish.config.schema import Config
from burnish.errors import BurnishError
from burnish.model.blueprint import read_blueprint
from burnish.objectives.estimates import normal_interval
from burnish.observe.terminal import note
from burnish.observe.trackers import check_installed
from burnish.parallel.mesh import current_mesh
from burnish.recipes.base import Recipe
from burnish.recipes.grpo import Grpo
from burnish.recipes.ppo import Ppo
from burnish.recipes.preference import Dpo, Rrhf, StableAlignment
from burnish.recipes.pretrain import Pretrain
from burnish.recipes.ranks import on_ranks
from burnish.recipes.reward import RewardModel
from burnish.recipes.sft import Sft
from burnish.training.export import save_base
from burnish.training.loop import Outcome, train
from burnish.training.method import Evaluation
from burnish.training.run_folder import RunFolder

RECIPES: dict[str, type[Recipe[Any]]] = {
    "pretrain": Pretrain,
    "sft": Sft,
    "reward": RewardModel,
    "dpo": Dpo,
    "rrhf": Rrhf,
    "stable_alignment": StableAlignment,
    "ppo": Ppo,
    "grpo": Grpo,
}
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)


def build_recipe(config: Config, *, training: bool = True) -> Recipe[Any]:
    if training:
        check_installed(config)
    return RECIPES[config.method](config, training=training)


def run_training(config: Config) -> Outcome:
    return on_ranks(_train, _prepare_training, config)


def run_evaluation(config: Config) -> dict[str, Any]:
    """With `eval.against`, also that model's metrics, and the difference in the main one."""

    def evaluate(own: Config) -> Evaluation:
        return on_ranks(_evaluate, partial(build_recipe, training=False), own)

    changes = {"model": config.eval.against, "tokenizer": None, "rollout": config.rollout.model_copy()}
    if other := config.eval.against and config.model_copy(update=changes):
        read_blueprint(other)  # a wrong name fails before the first evaluation
    ours = evaluate(config)
    if not other:
        return ours.metrics
    theirs = evaluate(other)
    paired = [value - theirs.by_prompt[place] for place, value in ours.by_prompt.items() if place in theirs.by_prompt]
    main = next(name for name in ("reward", "accuracy", "loss") if name in ours.metrics)
    difference = sum(paired) / len(paired) if paired else ours.metrics[main] - theirs.metrics[main]
    if len(paired) < len(ours.by_prompt) or ours.metrics["records"] != theirs.metrics["records"]:
        note("Warning: the models were not scored on all the same rows. Only rewards are compared on those they share.")
    bounds = dict(zip(("difference_low", "difference_high"), normal_interval(paired) or (), strict=False))
    return {
        **ours.metrics,
        **{f"against/{k}": v for k, v in theirs.metrics.items()},
        "difference": difference,
        **bounds,
    }


def _prepare_training(config: Config) -> Recipe[Any]:
    folder = RunFolder(config.output)
    saved = folder.adopt(config)
    current_mesh().world.wait()  # the first rank is about to change the folder
    with ExitStack() as on_failure:
        recipe = on_failure.enter_context(closing(build_recipe(config)))
        if saved:
            folder.refuse_changes(saved, config)
        on_failure.pop_all()
    return recipe


def _train(recipe: Recipe[Any]) -> Outcome:
    from safetensors import SafetensorError

    config, folder, hardware = recipe.config, RunFolder(recipe.config.output), recipe.hardware
    with ExitStack() as stack:
        current_mesh().world.once(lambda: stack.enter_context(folder.locked()))
        where = f"{hardware.device}" + f" x {config.parallel.ranks}" * (config.parallel.ranks > 1)
        note(
            f"{config.method}: {len(recipe.data)} records, {recipe.total_steps} steps, {hardware.precision} on {where}"
        )
        try:
            outcome = train(recipe, folder)
            if config.lora and config.lora.save_base:
                current_mesh().world.once(lambda: save_base(recipe.blueprint, folder.path / "base"))
            return outcome
        except (OSError, SafetensorError) as error:
            if isinstance(error, OSError) and not _is_failed_write(error, folder.path):
                raise
            raise BurnishError(f"Writing to {folder.path} failed: {error}. Earlier checkpoints are whole.") from error


def _is_failed_write(error: OSError, folder: Path) -> bool:
    """As opposed to, say, a file that a user's objective misses. A write to an open file fails without a name."""
    if names := [Path(name) for name in (error.filename, error.filename2) if isinstance(name, str | Path)]:
        return any(name.resolve().is_relative_to(folder.resolve()) for name in names)
    return error.errno in _DISK_FAULTS or isinstance(error, shutil.Error)


def _evaluate(recipe: Recipe[Any]) -> Evaluation:
    rows = "the eval.split of data" if recipe.config.eval.split else "data"
    note(f"Evaluating {recipe.config.model} on {rows}; eval_data, output and the training settings play no part.")
    recipe.load(None)
    return recipe.evaluate()
