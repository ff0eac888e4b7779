"""PaddleNLP's PPO and GRPO config."""

import re
from pathlib import Path

from burnish.compat.datasets import TEMPLATE, sources_of
from burnish.compat.table import Job, count, derived, idle, same
from burnish.errors import InputError

_KERNEL, _MEMORY = "a kernel switch", "memory is managed otherwise"
_SCHEDULES, _STRATEGIES = (
    ("linear", "cosine", "constant", "constant_with_warmup", "polynomial"),
    ("no", "steps", "epoch"),
)
_GRANULARITY = "recomputation is by whole layers"

KEYS = [
    derived("rl_algorithm", "ppo", "method rl.preset", kind=("ppo", "grpo", "reinforce_plus_plus")),
    derived("train_datasets", None, "data", "prompts are de-duplicated"),
    derived("eval_datasets", None, "eval_data"),
    derived("ptx_datasets", None, "ptx.data"),
    derived("prompt_key", "src", "data.columns"),
    derived("label_key", "tgt", "data.columns"),
    derived("response_key", "tgt", "data.columns"),
    same("actor_model_name_or_path", None, "model"),
    derived("reward_model_name_or_path", None, "reward", "without its stored normaliser; unused with a server"),
    same("reward_critic_model_name_or_path", None, "critic.model", only="ppo"),
    same("critic_model_name_or_path", None, "critic.model", only="ppo"),
    derived("use_rm_server", False, "reward"),
    derived("reward_server", None, "reward"),
    same("max_length", 2048, "max_length", "a prompt that fills it is dropped, not cut"),
    same("max_dec_len", 512, "rollout.max_new_tokens"),
    same("min_dec_len", 1, "rollout.min_new_tokens"),
    same("temperature", 1.0, "rollout.temperature"),
    same("top_p", 1.0, "rollout.top_p"),
    same("repetition_penalty", 1.0, "rollout.repetition_penalty"),
    count("num_return_sequences", 1, "rollout.group_size", "n"),
    count("rollout_n", None, "rollout.group_size", "its later name"),
    count("per_device_prompt_batch_size", 16, "rollout.steps_per_round", "P"),
    count("per_device_train_batch_size", 8, "batch_size", "B"),
    count("gradient_accumulation_steps", 1, "batch_size", "A"),
    idle("per_device_rollout_batch_size", None, _MEMORY, kind=int),
    same("update_iters", 1, "rollout.passes"),
    derived("max_steps", -1, "steps"),
    count("num_train_epochs", 3, "epochs", "without max_steps"),
    same("dataloader_drop_last", False, "drop_last"),
    same("learning_rate", 5e-5, "optim.lr"),
    derived("min_learning_rate", None, "optim.min_lr", kind=float),
    derived("lr_scheduler_type", "linear", "optim.schedule", kind=_SCHEDULES),
    derived("warmup_ratio", 0.0, "optim.warmup", "not rounded"),
    count("decay_steps", None, "optim.decay_steps"),
    same("weight_decay", 0.0, "optim.weight_decay", "not on names with bias or norm"),
    derived("adam_beta1", 0.9, "optim.betas"),
    derived("adam_beta2", 0.999, "optim.betas"),
    same("adam_epsilon", 1e-8, "optim.eps"),
    same("max_grad_norm", 1.0, "optim.clip"),
    same("seed", 42, "seed"),
    same("clip_range_ratio", 0.2, "rl.clip"),
    derived("clip_range_score", 50.0, "rl.reward_clip rl.kl_clip", "the first under PPO, the second under GRPO"),
    derived("ptx_coeff", 0.0, "ptx.weight"),
    derived("kl_coeff", 0.02, "kl"),
    derived("kl_loss_coeff", 0.001, "kl", only="grpo"),
    same("normalize_reward", False, "rl.normalize_reward"),
    derived("normalize_advantage", False, "rl.whiten rl.baseline"),
    same("clip_range_value", 5.0, "critic.clip", only="ppo"),
    same(
        "critic_learning_rate",
        None,
        "critic.optim.lr",
        "by default the actor's, as for the next five",
        kind=float,
        only="ppo",
    ),
    same("critic_weight_decay", None, "critic.optim.weight_decay", kind=float, only="ppo"),
    derived("critic_lr_scheduler_type", None, "critic.optim.schedule", kind=_SCHEDULES, only="ppo"),
    derived("critic_warmup_ratio", None, "critic.optim.warmup", kind=float, only="ppo"),
    derived("critic_min_learning_rate", None, "critic.optim.min_lr", kind=float, only="ppo"),
    same("critic_recompute", None, "critic.recompute", kind=bool, only="ppo"),
    same("recompute", False, "recompute"),
    idle("recompute_granularity", "full", _GRANULARITY),
    idle("critic_recompute_granularity", "full", _GRANULARITY),
    idle("recompute_use_reentrant", True, _GRANULARITY),
    derived("bf16", False, "precision"),
    derived("fp16", False, "precision"),
    idle("fp16_opt_level", "O1", "trained weights stay in float32"),
    idle("use_fusemt", True, _KERNEL),
    idle("use_flash_attention", False, _KERNEL),
    idle("fused_linear", True, _KERNEL),
    idle("use_fused_head_and_loss_fn", False, _KERNEL),
    derived("tensor_parallel_degree", -1, "parallel.tensor"),
    idle("tensor_parallel_output", True, "logits are never gathered"),
    derived("sequence_parallel", False, "parallel.sequence"),
    derived("pipeline_parallel_degree", -1, "parallel.pipeline"),
    idle("pipeline_parallel_config", "", "shapes may always vary"),
    derived("sharding", "", "parallel.shard"),
    derived(
        "sharding_parallel_degree",
        -1,
        "parallel.data",
        "without --devices. Sharding is over all data ranks, or at 1 none",
    ),
    derived("offload_level", "", "parallel.offload", "trained models stay on the device"),
    idle("release_grads", False, _MEMORY),
    idle("eval_mode", "", "sampling needs no second copy"),
    derived("autotuner_benchmark", False, "from_scratch steps save rollout.min_new_tokens"),
    derived("do_train", True, "data", "0 only evaluates"),
    derived("do_eval", False, "eval_data"),
    derived("evaluation_strategy", "no", "eval.every eval.every_epochs", kind=_STRATEGIES),
    count("eval_steps", None, "eval.every"),
    idle("per_device_eval_batch_size", 8, _MEMORY),
    derived("save_strategy", "steps", "checkpoint.every checkpoint.every_epochs", kind=_STRATEGIES),
    count("save_steps", 500, "checkpoint.every"),
    count("save_total_limit", None, "checkpoint.keep"),
    same("output_dir", None, "output", "`policy` there links to the result"),
    derived("logging_dir", None, "log.trackers log.links", "for TensorBoard, in place of VisualDL"),
    same("logging_steps", 500, "log.every"),
    derived("disable_tqdm", False, "log.bar"),
    idle("skip_profile_timer", True, "the trace is always on"),
]


def translate(job: Job) -> None:
    algorithm = job["rl_algorithm"]
    job.copy_direct(algorithm)
    job.set({"method": "ppo" if algorithm == "ppo" else "grpo", "rl.statistics": "round"})
    bare_file = re.fullmatch(r"[^:]+\.\w+", job["train_datasets"] or "")  # later versions take the tokenizer's template
    job.set({"chat_template": "auto" if bare_file else TEMPLATE})
    job.set({"steps": job["max_steps"]} if job["max_steps"] > 0 else {"epochs": job["num_train_epochs"]})
    job.set({"precision": "bf16" if job["bf16"] else "fp16" if job["fp16"] else "fp32"})
    _batches(job, _layout(job))
    _data(job)
    _reward(job)
    _optimizer(job, "optim", "")
    _ppo(job) if algorithm == "ppo" else _grpo(job, algorithm)
    _outputs(job)


def _layout(job: Job) -> int:
    """Returns the number of data replicas."""
    tensor, pipeline = (
        1 if job.devices == 1 else max(1, job[f"{name}_parallel_degree"]) for name in ("tensor", "pipeline")
    )
    devices = job.devices or tensor * pipeline * max(1, job["sharding_parallel_degree"])
    data, rest = divmod(devices, tensor * pipeline)
    if rest:
        raise InputError(
            f"--devices {devices} is no multiple of the tensor and pipeline degrees, {tensor} x {pipeline}."
        )
    if not job.devices:
        job.differ(f"The job is taken to have had {devices} devices. --devices N says otherwise.")
    levels = {"stage1": "optimizer", "stage2": "gradients", "stage3": "full"}
    stages = _words(job, "sharding", [*levels, "offload"]) if data > 1 and job["sharding_parallel_degree"] != 1 else []
    moved = _words(job, "offload_level", ["freeze_model", "optimizer", "train_model"])
    offload = ["idle"] * ("freeze_model" in moved) + ["optimizer"] * ("optimizer" in moved or "offload" in stages)
    job.set(
        {"parallel.data": data, "parallel.tensor": tensor, "parallel.pipeline": pipeline, "parallel.offload": offload}
    )
    job.set({"parallel.shard": next((levels[word] for word in stages if word in levels), "none")})
    job.set({"parallel.sequence": tensor > 1 and job["sequence_parallel"]})
    return data


def _words(job: Job, name: str, known: list[str]) -> list[str]:
    if unknown := set(job[name].split()) - set(known):
        raise InputError(f"{name}: '{min(unknown)}' is none of {', '.join(known)}.")
    return job[name].split()


def _batches(job: Job, replicas: int) -> None:
    size = job["rollout_n"] or job["num_return_sequences"]
    per_step = job["per_device_train_batch_size"] * job["gradient_accumulation_steps"] * replicas
    per_round, prompts = job["per_device_prompt_batch_size"] * replicas, max(1, round(per_step / size))
    steps = max(1, round(per_round / prompts))
    job.set({"rollout.group_size": size, "batch_size": prompts, "rollout.steps_per_round": steps})
    if (prompts * size, steps * prompts) != (per_step, per_round):
        job.differ(f"No group or step is split: a step has {prompts} prompts, and a rollout {steps} steps.")
    if job["ptx_datasets"] and job["ptx_coeff"]:
        job.set({"ptx.data": sources_of("ptx_datasets", job["ptx_datasets"]), "ptx.weight": job["ptx_coeff"]})
        job.set({"ptx.batch_size": per_step, "ptx.halve": True})
    elif job["ptx_datasets"] or job["ptx_coeff"]:
        job.differ("There is no PTX loss: it needs both ptx_datasets and a ptx_coeff above 0.")


def _data(job: Job) -> None:
    names = {"prompt_key": "prompt", "label_key": "answer", "response_key": "answer"}
    job.columns = {column: job[name] for name, column in names.items() if name in job.given}
    settings = {"unique": True, **({"columns": job.columns} if job.columns else {})}
    job.trains, strategy = job["do_train"], job["evaluation_strategy"]
    name = "train_datasets" if job.trains else "eval_datasets"
    job.set({"data": job[name] and sources_of(name, job[name], **settings)})
    if job.trains and (job["do_eval"] or strategy != "no") and job["eval_datasets"] and not job["autotuner_benchmark"]:
        job.set({"eval_data": sources_of("eval_datasets", job["eval_datasets"], **settings)})
        job.set({"eval.every": (job["eval_steps"] or job["logging_steps"]) if strategy == "steps" else 0})
        job.set({"eval.every_epochs": int(strategy == "epoch")})


def _reward(job: Job) -> None:
    if job["use_rm_server"] and not job["reward_server"]:
        raise InputError("use_rm_server is on, so reward_server must be its URL.")
    if job["use_rm_server"]:
        job.set({"reward": job["reward_server"]})
    elif job["reward_model_name_or_path"]:
        job.set({"reward": {"source": f"model:{job['reward_model_name_or_path']}", "logit": True}})


def _optimizer(job: Job, section: str, prefix: str) -> None:
    def own(name: str) -> object:
        return job[name] if job[prefix + name] is None else job[prefix + name]

    style = str(own("lr_scheduler_type"))
    schedule = "constant" if style.startswith("constant") else "linear" if style == "polynomial" else style
    keys = {"schedule": schedule, "warmup": 0 if style == "constant" else own("warmup_ratio"), "counting": "current"}
    keys |= {"betas": [job["adam_beta1"], job["adam_beta2"]], "no_decay": ["bias", "norm"]}
    if schedule != "constant":
        keys |= {"min_lr": own("min_learning_rate"), "decay_steps": job["decay_steps"]}
    job.set({f"{section}.{name}": value for name, value in keys.items()})


def _ppo(job: Job) -> None:
    job.set({"kl": job["kl_coeff"], "rl.reward_clip": job["clip_range_score"], "rl.whiten": job["normalize_advantage"]})
    _optimizer(job, "critic.optim", "critic_")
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


def _outputs(job: Job) -> None:
    strategy = job["save_strategy"]
    job.set({"checkpoint.every": job["save_steps"] if strategy == "steps" else 0, "log.bar": not job["disable_tqdm"]})
    job.set({"checkpoint.every_epochs": int(strategy == "epoch"), "checkpoint.keep": job["save_total_limit"] or 10**6})
    if job["logging_dir"]:
        job.set({"log.trackers": ["tensorboard"]})
        job.link("tensorboard", job["logging_dir"])
    if job["autotuner_benchmark"]:
        job.keys.pop("epochs", None)
        job.set({"from_scratch": True, "steps": 5, "save": False, "rollout.min_new_tokens": job["max_dec_len"]})
    else:
        job.link("model", job["output_dir"] and str(Path(job["output_dir"], "policy")))
