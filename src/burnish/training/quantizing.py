"""What `quantize` applies to in a job."""

from collections.abc import Iterable
from dataclasses import replace

from burnish.algorithms.models import policy_spec
from burnish.config.schema import Config
from burnish.errors import InputError
from burnish.model.spec import ModelSpec
from burnish.observe.terminal import logger
from burnish.rewards.mixture import Reward
from burnish.rewards.models import ModelScorer
from burnish.store.result import config_of_run


def evaluated_spec(config: Config) -> ModelSpec:
    """The model of a job that trains nothing. The settings of a run that quantised only its frozen models spare it."""
    spec = policy_spec(config).frozen()
    places = [config.model, *([config.output] if "output" in config.model_fields_set else [])]
    runs = filter(None, map(config_of_run, places))
    if not (config.quantize and any(run.quantize and not run.lora for run in runs)):
        return spec
    logger.info("As in the run, which had no lora, quantize applies only to references, teachers and reward models.")
    return replace(spec, quantize=None)


def check_quantized(policy: ModelSpec, others: Iterable[ModelSpec], reward: Reward | None) -> None:
    """Under `lora` the base is quantised. Without, the policy is trained whole, and only its companions can be."""
    if not policy.quantize or policy.is_quantized:
        return
    frozen = [spec for spec in others if spec.is_quantized]
    scorers = [*reward.trained_on(), *reward.trained_on(cost=True)] if reward else []
    if not frozen and not any(isinstance(scorer, ModelScorer) for scorer in scorers):
        raise InputError(
            "quantize: this run has no frozen model, as it trains all weights and has no reference, teacher or "
            "reward model. Add lora={} for QLoRA, or remove quantize."
        )
    differs = " So the reference differs from the starting policy." * any(spec.is_reference for spec in frozen)
    logger.info(f"Without lora, quantize applies to the frozen models and not to the policy.{differs}")
