"""What all of PaddleNLP's scripts share: the settings of its Trainer."""

from collections.abc import Callable
from typing import Any

from burnish.compat.beaver import set_precision
from burnish.compat.table import NO_LIMIT, Job
from burnish.errors import InputError

_TRACKERS = {"visualdl": ["tensorboard"], "tensorboard": ["tensorboard"], "wandb": ["wandb"], "none": []}
_TRACKERS["all"] = ["tensorboard", "wandb"]


def set_trainer(job: Job, sources: Callable[[str], Any]) -> int:
    """`sources` gives the data of the split `train` or `dev`. Returns the number of data replicas."""
    timed = job["benchmark"] or job["autotuner_benchmark"]
    if job["autotuner_benchmark"]:
        job.set({"from_scratch": True, "steps": 5})
    else:
        job.set({"steps": job["max_steps"]} if job["max_steps"] > 0 else {"epochs": job["num_train_epochs"]})
    set_precision(job)
    job.set({"optim.loss_scale.initial": job["scale_loss"] if job["fp16"] else None})
    job.set({"device": "cpu" if job["device"] == "cpu" else None, "save": not timed})
    job.trains = job["do_train"] or timed
    job.set({"data": sources("train" if job.trains else "dev")})
    strategy = job["evaluation_strategy"]
    if job.trains and not timed and (job["do_eval"] or strategy != "no") and (held_out := sources("dev")):
        job.set({"eval_data": held_out, "eval.every_epochs": int(strategy == "epoch")})
        job.set({"eval.every": 0 if strategy == "epoch" else job["eval_steps"] or job["logging_steps"]})
    _checkpoints(job)
    _logs(job)
    return _layout(job)


def _layout(job: Job) -> int:
    degrees = (max(1, job[f"{name}_parallel_degree"]) for name in ("tensor", "pipeline"))
    tensor, pipeline = (1, 1) if job.devices == 1 else degrees
    devices = job.devices or tensor * pipeline * max(1, job["sharding_parallel_degree"])
    data, rest = divmod(devices, tensor * pipeline)
    if rest:
        raise InputError(
            f"--devices {devices} is no multiple of the tensor and pipeline degrees, {tensor} x {pipeline}."
        )
    if not job.devices:
        job.differ(f"The job is taken to have had {devices} devices. --devices N says otherwise.")
    levels = {"stage1": "optimizer", "stage2": "gradients", "stage3": "full"}
    stages = words(job, "sharding", [*levels, "offload"]) if data > 1 and job["sharding_parallel_degree"] != 1 else []
    job.set({"parallel.data": data, "parallel.tensor": tensor, "parallel.pipeline": pipeline})
    job.set({"parallel.offload": ["optimizer"] if job["offload_optim"] or "offload" in stages else []})
    job.set({"parallel.shard": next((levels[word] for word in stages if word in levels), "none")})
    job.set({"parallel.sequence": tensor > 1 and job["sequence_parallel"]})
    return data


def words(job: Job, name: str, known: list[str]) -> list[str]:
    """Of a setting that lists its choices."""
    given = (job[name] if isinstance(job[name], str) else " ".join(map(str, job[name] or ()))).split()
    if unknown := set(given) - set(known):
        raise InputError(f"{name}: '{min(unknown)}' is none of {', '.join(known)}.")
    return given


def set_optimizer(job: Job, section: str = "optim", prefix: str = "") -> None:
    """A key with `prefix`, where the job gives one, wins over the plain one."""

    def setting(name: str) -> Any:
        return job[prefix + name if prefix + name in job.given else name]

    style = setting("lr_scheduler_type")
    schedule = "constant" if style.startswith("constant") else "linear" if style == "polynomial" else style
    keys = {"schedule": schedule, "betas": [job["adam_beta1"], job["adam_beta2"]], "no_decay": ["bias", "norm"]}
    if style != "constant":
        keys["warmup"] = job["warmup_steps"] or setting("warmup_ratio")
    if schedule != "constant":
        floor = setting("min_learning_rate") if "min_learning_rate" in job.table else None
        keys["min_lr"] = job["lr_end"] if floor is None and style == "polynomial" else floor
        keys["decay_steps"] = setting("decay_steps") if setting("decay_steps") > 0 else None
    job.set({f"{section}.{name}": value for name, value in keys.items()})


def _checkpoints(job: Job) -> None:
    strategy = job["save_strategy"]
    job.set({"checkpoint.every": job["save_steps"] if strategy == "steps" else 0})
    job.set({"checkpoint.every_epochs": int(strategy == "epoch")})
    if "eval_data" in job.keys and job["load_best_model_at_end"]:
        job.set({"checkpoint.keep": NO_LIMIT})
        job.differ("The result is the last step's, not the best. All checkpoints are kept, and eval.jsonl ranks them.")
    else:
        job.set({"checkpoint.keep": job["save_total_limit"] or NO_LIMIT})


def _logs(job: Job) -> None:
    named = words(job, "report_to", list(_TRACKERS)) or ["visualdl" if job["logging_dir"] else "none"]
    trackers = sorted({tracker for name in named for tracker in _TRACKERS[name]})
    job.set({"log.bar": not job["disable_tqdm"], "log.trackers": trackers})
    job.set({"log.name": job["run_name"] if "wandb" in trackers else None})
    if trackers:
        job.link(trackers[0], job["logging_dir"])


def set_template(job: Job, model_key: str, none: str = "none") -> None:
    choice = job["chat_template"]
    if choice.lower() != "none" and choice != job[model_key]:
        raise InputError(
            f"chat_template: Paddle's template files are not read. Give none or the value of {model_key}, "
            "or a Jinja file after the job: chat_template=FILE."
        )
    job.set({"chat_template": none if choice.lower() == "none" else "auto"})
