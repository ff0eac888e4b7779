"""The `arguments.json` of Safe-RLHF's reward trainer, and of ScoreLM's."""

from burnish.compat.datasets import TEMPLATE, sources_of
from burnish.compat.table import Job, count, derived, idle, refused, same
from burnish.errors import InputError

_DUMP, _PARSER = "a runtime dump", "DeepSpeed's parser adds it"
_FILE = "a DeepSpeed config file is not read. Set zero_stage and offload, or Burnish's parallel keys"
# Transformers' restarts have one cycle, and its polynomial has power 1.
_SCHEDULES = {"linear": "linear", "cosine": "cosine", "cosine_with_restarts": "cosine", "polynomial": "linear"}
_SCHEDULES |= {"constant": "constant", "constant_with_warmup": "constant"}
_NORMALIZERS = {"ExponentialMovingAverage": "moving_average", "RunningMeanStd": "running"}
_OFFLOAD = {"none": [], "parameter": ["parameters"], "optimizer": ["optimizer"], "all": ["parameters", "optimizer"]}

KEYS = [
    same("model_name_or_path", None, "model"),
    same("max_length", 512, "max_length"),
    same("trust_remote_code", False, "trust_remote_code"),
    derived("train_datasets", None, "data", kind=object),
    derived("eval_datasets", None, "eval_data", kind=object),
    derived("loss_type", "sequence-wise", "reward_model.loss", kind=("sequence-wise", "token-wise")),
    same("epochs", 1, "epochs"),
    count("per_device_train_batch_size", 16, "batch_size", "times accumulation and devices"),
    idle("per_device_eval_batch_size", 16, "memory is managed otherwise"),
    count("gradient_accumulation_steps", 1, "batch_size"),
    same("gradient_checkpointing", False, "recompute"),
    same("regularization", 0.0, "reward_model.regularization"),
    derived("normalize_score_during_training", False, "reward_model.normalize"),
    derived("normalizer_type", None, "reward_model.normalizer", kind=tuple(_NORMALIZERS)),
    derived("normalizer_momentum", None, "reward_model.momentum", kind=float),
    same("lr", 2e-5, "optim.lr"),
    same("learning_rate", None, "optim.lr", kind=float),
    derived("lr_scheduler_type", "cosine", "optim.schedule", kind=tuple(_SCHEDULES)),
    derived("lr_warmup_ratio", 0.0, "optim.warmup"),
    same("weight_decay", 1e-6, "optim.weight_decay", "not on names with bias or layernorm.weight"),
    same("seed", 42, "seed"),
    derived("fp16", False, "precision"),
    derived("bf16", False, "precision"),
    same("tf32", None, "tf32", kind=bool),
    same("lm_coef", 0.0, "lm_coef"),
    same("freeze_transformer_layers", False, "reward_model.freeze_backbone"),
    derived("need_eval", False, "eval_data"),
    derived("eval_strategy", "epoch", "eval.every eval.every_epochs", kind=("epoch", "steps")),
    count("eval_interval", 10**6, "eval.every", "micro-batches become steps"),
    derived("eval_split_ratio", None, "eval.split", kind=float),
    same("output_dir", None, "output"),
    derived("log_type", "wandb", "log.trackers", kind=("wandb", "tensorboard")),
    derived("log_dir", None, "log.links"),
    same("log_project", None, "log.project", only="wandb"),
    same("log_run_name", None, "log.name", only="wandb"),
    same("log_group", None, "log.group", only="wandb"),
    derived("save_16bit", False, "save_precision"),
    count("save_interval", 10**6, "checkpoint.every", "micro-batches become steps"),
    derived("zero_stage", 0, "parallel.shard", kind=(0, 1, 2, 3)),
    derived("offload", "none", "parallel.offload", "parameters only with stage 3", kind=tuple(_OFFLOAD)),
    idle("deepspeed", False, _PARSER),
    idle("deepscale", False, _PARSER),
    refused("deepspeed_config", _FILE),
    refused("deepscale_config", _FILE),
    *(idle(name, None, _DUMP, kind=object) for name in ("local_rank", "global_rank", "device")),
    *(idle(name, None, _DUMP, kind=object) for name in ("num_update_steps_per_epoch", "total_training_steps")),
]


def translate(job: Job) -> None:
    devices, accumulation, tracker = job.devices or 1, job["gradient_accumulation_steps"], job["log_type"]
    job.copy_direct(tracker)
    if not job.devices:
        job.differ(
            "The file does not say how many devices the job had, so it is taken as one. --devices N says otherwise."
        )
    if job["fp16"] and job["bf16"]:
        raise InputError("fp16 and bf16 are both on. Keep one.")
    precision = "bf16" if job["bf16"] else "fp16" if job["fp16"] else "fp32"
    job.set({"method": "reward", "chat_template": TEMPLATE, "precision": precision, "log.trackers": [tracker]})
    job.set({"data": job["train_datasets"] and sources_of("train_datasets", job["train_datasets"])})
    job.set({"batch_size": job["per_device_train_batch_size"] * accumulation * devices, "parallel.data": devices})
    job.set({"parallel.shard": ("none", "optimizer", "gradients", "full")[job["zero_stage"]]})
    job.set(
        {
            "parallel.offload": [
                part for part in _OFFLOAD[job["offload"]] if part != "parameters" or job["zero_stage"] == 3
            ]
        }
    )
    job.set({"checkpoint.every": max(1, job["save_interval"] // accumulation)})
    job.set({"save_precision": ("bf16" if job["bf16"] else "fp16") if job["save_16bit"] else "fp32"})
    job.link(tracker, job["log_dir"])

    style = job["lr_scheduler_type"]
    job.set({"optim.schedule": _SCHEDULES[style], "optim.warmup": 0 if style == "constant" else job["lr_warmup_ratio"]})
    job.set({"optim.min_lr": 1e-7 * (style == "polynomial"), "optim.no_decay": ["bias", "layernorm.weight"]})
    job.set({"reward_model.loss": job["loss_type"].removesuffix("-wise")})
    if normalizer := _NORMALIZERS.get(job["normalizer_type"]):
        when = "training" if job["normalize_score_during_training"] else "never"
        job.set({"reward_model.normalizer": normalizer, "reward_model.normalize": when})
        job.set({"reward_model.momentum": job["normalizer_momentum"] if normalizer == "moving_average" else None})
    if job["need_eval"]:
        _evaluation(job, accumulation)


def _evaluation(job: Job, accumulation: int) -> None:
    if (job["eval_datasets"] is None) == (job["eval_split_ratio"] is None):
        raise InputError("need_eval takes exactly one of eval_datasets and eval_split_ratio.")
    job.set({"eval_data": job["eval_datasets"] and sources_of("eval_datasets", job["eval_datasets"])})
    by_step = job["eval_strategy"] == "steps"
    job.set({"eval.every": max(1, job["eval_interval"] // accumulation)} if by_step else {"eval.every_epochs": 1})
    job.set({"eval.split": job["eval_split_ratio"]})
