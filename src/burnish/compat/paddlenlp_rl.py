"""PaddleNLP's PPO, GRPO and REINFORCE++ configs."""

import math
from pathlib import Path
from typing import Any

from burnish.compat.beaver import set_rollouts
from burnish.compat.datasets import TEMPLATE, is_bare_file, sources_of
from burnish.compat.paddlenlp_keys import LEGACY_RL
from burnish.compat.paddlenlp_trainer import set_optimizer, set_template, set_trainer, words
from burnish.compat.specs import AS_RENDERED
from burnish.compat.table import Job
from burnish.errors import InputError


def translate_rl(job: Job) -> None:
    # The earlier script takes datasets by name and renders their prompts. The later one takes files, as they are.
    specs = job["train_datasets"] or job["eval_datasets"]
    later = is_bare_file(specs) if specs else "global_batch_size" in job.given
    job.table = {**job.table, **{key.name: key for key in ([] if later else LEGACY_RL)}}
    algorithm = job["rl_algorithm"]
    job.copy_direct(algorithm)
    job.set({"method": "ppo" if algorithm == "ppo" else "grpo", "rl.statistics": "round", "optim.counting": "current"})
    _batches(job, _data_and_trainer(job, later), later)
    _reward(job)
    _clipping(job)
    set_optimizer(job)
    _ppo(job) if algorithm == "ppo" else _grpo(job, algorithm)
    moved = words(job, "offload_level", ["freeze_model", "optimizer", "train_model"])
    optimizer = "optimizer" in (*moved, *job.keys["parallel.offload"])
    job.set({"parallel.offload": ["idle"] * ("freeze_model" in moved) + ["optimizer"] * optimizer})
    if job["autotuner_benchmark"]:
        job.set({"rollout.min_new_tokens": job["max_dec_len"]})
    if job.keys["save"]:
        job.link("model", job["output_dir"] and str(Path(job["output_dir"], "policy")))


def _data_and_trainer(job: Job, later: bool) -> int:
    """Returns the number of data replicas."""
    names = {"prompt_key": "prompt", "response_key": "answer"}
    job.columns = {column: job[name] for name, column in names.items() if name in job.given}
    settings = {"unique": not later, **({"columns": job.columns} if job.columns else {})}
    if later:
        set_template(job, "actor_model_name_or_path", none=AS_RENDERED)
    else:
        job.set({"chat_template": TEMPLATE})

    def sources(split: str) -> Any:
        name = "train_datasets" if split == "train" else "eval_datasets"
        return job[name] and sources_of(name, job[name], **settings)

    return set_trainer(job, sources)


def _batches(job: Job, replicas: int, later: bool) -> None:
    size, by_device = job["rollout_n"], not later or "per_device_prompt_batch_size" in job.given
    if by_device and not job.given.keys() & {"global_batch_size", "global_mini_batch_size"}:
        per_rollout = job["per_device_prompt_batch_size"] * replicas
        per_step = job["per_device_train_batch_size"] * job["gradient_accumulation_steps"] * replicas
    else:
        per_rollout = job["global_batch_size"]
        per_step = size * (job["global_mini_batch_size"] if job["global_mini_batch_size"] > 0 else per_rollout)
        if job["update_iters"] > 1:
            job.differ("Each of the update_iters passes makes steps of its own; PaddleNLP makes its steps larger.")
    set_rollouts(job, size, per_step, per_rollout)
    if job["dynamic_sampling"]:
        drawn = job["global_gen_batch_size"] if job["global_gen_batch_size"] > 0 else per_rollout
        job.set({"rl.refill": max(1, math.ceil(job["max_gen_batches"] * drawn / per_rollout) - 1)})


def _reward(job: Job) -> None:
    if job["use_rule_reward"]:
        job.set({"reward": {"source": "number", "marker": "####"}})
    elif job["use_rm_server"] and not job["reward_server"]:
        raise InputError("use_rm_server is on, so reward_server must be its URL.")
    elif job["use_rm_server"]:
        job.set({"reward": job["reward_server"]})
    elif job["reward_model_name_or_path"]:
        job.set({"reward": {"source": f"model:{job['reward_model_name_or_path']}", "logit": True}})
    if job["enable_overlong_reward_buffer"] and (penalty := job["overlong_penalty_factor"]):
        job.set({"rl.length_penalty": penalty, "rl.length_buffer": job["overlong_reward_buffer"]})


def _clipping(job: Job) -> None:
    low, high = (job[f"clip_range_ratio_{side}"] or job["clip_range_ratio"] for side in ("low", "high"))
    job.set({"rl.clip": low, "rl.clip_high": None if high == low else high})


def _ppo(job: Job) -> None:
    job.set({"kl": job["kl_coeff"], "rl.reward_clip": job["clip_range_score"], "rl.whiten": job["normalize_advantage"]})
    job.set({"critic.optim.counting": "current"})
    set_optimizer(job, "critic.optim", "critic_")
    for name in ("lr", "weight_decay", "eps", "clip"):
        job.keys.setdefault(f"critic.optim.{name}", job.keys[f"optim.{name}"])
    floor, actors = job.keys.get("critic.optim.min_lr"), job.keys.get("optim.min_lr")
    if floor != actors:
        job.differ(
            "critic_min_learning_rate is honoured; PaddleNLP takes the actor's.", f"critic.optim.min_lr={actors or 0}"
        )


def _grpo(job: Job, algorithm: str) -> None:
    alone, whiten = job.keys["rollout.group_size"] == 1, job["normalize_advantage"]
    honoured = "kl_coeff" in job.given and "kl_loss_coeff" not in job.given
    job.set({"kl": job["kl_coeff" if honoured or algorithm != "grpo" else "kl_loss_coeff"]})
    if algorithm != "grpo":
        job.set({"rl.preset": "reinforce++", "rl.reward_clip": job["clip_range_score"]})
        if "normalize_advantage" in job.given and not whiten:
            job.set({"rl.whiten": False})
            job.differ("normalize_advantage is honoured; PaddleNLP's REINFORCE++ always whitens.", "rl.whiten=true")
        return
    baseline = "group" if not alone else "batch" if whiten or job["normalize_reward"] else "none"
    job.set({"rl.kl_clip": job["clip_range_score"], "rl.baseline": baseline, "rl.whiten": whiten and not alone})
    if honoured:
        job.differ("kl_coeff weighs the KL loss; PaddleNLP's GRPO ignores it.", "kl=0.001")
    if job["normalize_reward"]:
        job.differ("normalize_reward is honoured; PaddleNLP's GRPO ignores it.", "rl.normalize_reward=false")
    if baseline == "batch":
        job.differ(
            "With one sample per prompt, normalising makes the batch the baseline; PaddleNLP has none.",
            "rl.baseline=none",
        )
    elif whiten:
        job.differ("normalize_advantage is honoured; PaddleNLP's GRPO ignores it.", "rl.whiten=false")
