"""What PaddleNLP's RLHF scripts took over from Safe-RLHF's: the score model's keys, PPO's batches and PTX."""

from burnish.compat.datasets import sources_of
from burnish.compat.table import Job, Key, derived, same
from burnish.errors import InputError

MEMORY = "memory is managed otherwise"
_NORMALIZERS = {"ExponentialMovingAverage": "moving_average", "RunningMeanStd": "running"}


def score_keys(normalizer: str | None) -> list[Key]:
    return [
        derived("loss_type", "sequence-wise", "reward_model.loss", kind=("sequence-wise", "token-wise")),
        same("regularization", 0.0, "reward_model.regularization"),
        derived("normalize_score_during_training", False, "reward_model.normalize"),
        derived("normalizer_type", normalizer, "reward_model.normalizer", kind=tuple(_NORMALIZERS)),
        derived("normalizer_momentum", None, "reward_model.momentum", kind=float),
    ]


def set_score_model(job: Job) -> None:
    job.set({"reward_model.loss": job["loss_type"].removesuffix("-wise")})
    if normalizer := _NORMALIZERS.get(job["normalizer_type"]):
        when = "training" if job["normalize_score_during_training"] else "never"
        job.set({"reward_model.normalizer": normalizer, "reward_model.normalize": when})
        job.set({"reward_model.momentum": job["normalizer_momentum"] if normalizer == "moving_average" else None})


def set_precision(job: Job) -> None:
    if job["fp16"] and job["bf16"]:
        raise InputError("fp16 and bf16 are both on. Keep one.")
    job.set({"precision": "bf16" if job["bf16"] else "fp16" if job["fp16"] else "fp32"})


def set_rollouts(job: Job, group_size: int, step_sequences: int, rollout_prompts: int) -> None:
    """The sizes are those of all devices together."""
    prompts = max(1, round(step_sequences / group_size))
    steps = max(1, round(rollout_prompts / prompts))
    job.set({"rollout.group_size": group_size, "batch_size": prompts, "rollout.steps_per_round": steps})
    if (prompts * group_size, steps * prompts) != (step_sequences, rollout_prompts):
        job.differ(f"No group or step is split: a step has {prompts} prompts, and a rollout {steps} steps.")
    if job["ptx_datasets"] and job["ptx_coeff"]:
        job.set({"ptx.data": sources_of("ptx_datasets", job["ptx_datasets"]), "ptx.weight": job["ptx_coeff"]})
        job.set({"ptx.batch_size": step_sequences, "ptx.halve": True})
    elif job["ptx_datasets"] or job["ptx_coeff"]:
        job.differ("There is no PTX loss: it needs both ptx_datasets and a ptx_coeff above 0.")
