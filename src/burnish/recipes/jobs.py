"""Training and evaluation, from a checked config."""

from contextlib import closing
from typing import Any

from burnish.config.schema import Config
from burnish.errors import BurnishError
from burnish.observe.terminal import note
from burnish.observe.trackers import check_installed
from burnish.recipes.base import Recipe
from burnish.recipes.grpo import Grpo
from burnish.recipes.ppo import Ppo
from burnish.recipes.preference import Dpo, Rrhf, StableAlignment
from burnish.recipes.pretrain import Pretrain
from burnish.recipes.reward import RewardModel
from burnish.recipes.sft import Sft
from burnish.training.loop import Outcome, train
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


def build_recipe(config: Config, *, training: bool = True) -> Recipe[Any]:
    if training:
        check_installed(config)
    return RECIPES[config.method](config, training=training)


def run_training(config: Config) -> Outcome:
    from safetensors import SafetensorError

    folder = RunFolder(config.output)
    saved = folder.adopt(config)
    with closing(build_recipe(config)) as recipe:
        if saved:
            folder.refuse_changes(saved, config)
        steps, hardware = recipe.total_steps, recipe.hardware
        with folder.locked():
            note(
                f"{config.method}: {len(recipe.data)} records, {steps} steps, {hardware.precision} on {hardware.device}"
            )
            try:
                return train(recipe, folder)
            except (OSError, SafetensorError) as error:
                raise BurnishError(
                    f"Writing to {folder.path} failed: {error}. Earlier checkpoints are whole."
                ) from error


def run_evaluation(config: Config) -> dict[str, Any]:
    with closing(build_recipe(config, training=False)) as recipe:
        rows = "the eval.split of data" if config.eval.split else "data"
        note(f"Evaluating model on {rows}; eval_data, output and the training settings play no part.")
        recipe.load(None)
        return recipe.evaluate().metrics
