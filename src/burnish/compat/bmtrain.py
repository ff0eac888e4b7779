"""A stage of CPM-9G's training on BMTrain, as Burnish's keys."""

import re
from pathlib import Path
from typing import Any

from burnish.compat.bmtrain_keys import BY_EPOCH, KEYS, LAYERS, RL, STAGES
from burnish.compat.commands import Command, stage_of_script
from burnish.compat.specs import write_spec
from burnish.compat.table import NO_LIMIT, Job, Key
from burnish.data.readers import is_text
from burnish.errors import InputError, suggest
from burnish.store.result import config_of_run

TABLES = {"": KEYS}
_SCRIPTS = {"pretrain_cpm9g.py": "pretrain", "sft_cpm9g.py": "finetune", "sft_cpm9g_delta.py": "finetune"}
_OTHER_SCRIPTS = {
    "pretrain_llama*.py": "burnish train method=pretrain model=MODEL data=FILE",
    "sft_llama*lora.py sft_llama_delta.py": "burnish train method=sft model=MODEL data=FILE lora.rank=8",
    "sft_llama*.py": "burnish train method=sft model=MODEL data=FILE",
    "train.py pipe_train.py": "burnish train method=pretrain from_scratch=true model=MODEL data=FILE",
    "bmtrain*_hug*.py convert.py convert_ckpt_pipe.py": "burnish export RUN FOLDER",
}
_FEEDBACK = {"rrhf": "rrhf", "dpo": "dpo", "stablealignment": "stable_alignment"}


def stage_of(command: Command) -> str:
    if command.script:
        return stage_of_script(command.script, _SCRIPTS, _OTHER_SCRIPTS)
    stage = command.words.pop(0) if command.words else ""
    if stage not in STAGES:
        raise InputError(f"from bmtrain needs a stage or a script, and '{stage}' is neither. {suggest(stage, STAGES)}")
    return stage


def keys_of(stage: str) -> list[Key]:
    return [key for key in KEYS if not key.scopes or stage in key.scopes]


def translate(job: Job, stage: str) -> None:
    job.copy_direct(stage)
    if stage == "rlhf" and "--lr" in job.given and "--actor-lr" not in job.given:
        job.set({"optim.lr": job["--lr"]})
    job.set({"precision": "bf16" if job["--bf16"] else "fp16", "recompute": not job["--new-bmt"]})
    job.set({"checkpoint.keep": NO_LIMIT if stage not in ("reward", "rlhf") else None})
    job.set({"method": {"finetune": "sft", "rlhf": "ppo", "simple_rlhf": "ppo"}.get(stage, stage)})
    job.set({} if stage == "pretrain" else {"chat_template": "none"})
    _model(job, stage)
    _batches(job, stage)
    _data(job, stage)
    _optimizer(job, stage)
    _outputs(job, stage)
    _restart(job, stage)
    if stage in RL.split():
        _rlhf(job, stage)
    elif stage == "feedback_learning":
        _feedback(job)


def _checkpoint(job: Job, path: str | None, delta: str | None = None) -> str | None:
    """A Burnish run is taken as it is. Anything else needs the model's JSON and vocabulary."""
    if path and not path.endswith(".pt") and not delta:
        return path
    if not (config := job["--model-config"]) or not (vocabulary := job["--vocab"]):
        if path:
            raise InputError(f"{path} needs --model-config and --vocab.")
        return None
    alpha = job["--lora-alpha"] if delta or (path and "--lora-alpha" in job.given) else None
    return write_spec("cpm9g", config=config, vocab=vocabulary, weights=path, delta=delta, alpha=alpha)


def _model(job: Job, stage: str) -> None:
    load = (stage == "reward" and job["--load-all"]) or job["--load"]
    job.set({"model": _checkpoint(job, load, job["--load-delta"])})
    job.set({"from_scratch": not load and "model" in job.keys})
    if "--model-config" in job.given and not job["--bf16"]:
        job.differ(
            "The precision is fp16, whatever half and bf16 in the model's JSON say.", "precision=bf16 or fp32, to match"
        )
    if job["--delta-type"] not in (None, "lora"):
        raise InputError(f"--delta-type: PEFT has no {job['--delta-type']} for this network. Use lora.")
    if job["--delta-type"] or job["--delta-tuning"]:
        targets = [LAYERS.get(name.rpartition(".")[2], name) for name in job["--lora-layer"]]
        job.set({"lora.rank": job["--lora-r"], "lora.alpha": job["--lora-alpha"], "lora.targets": targets})
        job.set({"lora.dropout": job["--lora-dropout"], "lora.save_base": job["--save-origin-model"]})


def _batches(job: Job, stage: str) -> None:
    data, rest = divmod(job.devices or job["--tp"], job["--tp"])
    if rest:
        raise InputError(f"--devices {job.devices} is no multiple of --tp.")
    if not job.devices:
        job.differ(f"The job is taken to have had {job['--tp']} devices. --devices N says otherwise.")
    size = job["--batch-size"] * job["--gradient-accumulation-steps"] * data * job["--tp"]
    job.set({"batch_tokens": size * job["--max-length"]} if stage in ("pretrain", "finetune") else {"batch_size": size})
    job.set({"parallel.data": data, "parallel.tensor": job["--tp"], "parallel.shard": "full" if data > 1 else "none"})
    job.set({"parallel.offload": ["optimizer"] * job["--offload"]})
    job.set({"epochs": job["--epoch"]} if stage in BY_EPOCH.split() else {"steps": job["--train-iters"]})
    if stage == "simple_rlhf":
        job.set({"rollout.steps_per_round": max(1, round(job["--sample-batch-size"] * data * job["--tp"] / size))})


def data_path(path: str, **options: Any) -> str:
    """Plain text has no records to convert."""
    return path if is_text(path) else write_spec("bmtrain", path=path, **options)


def _data(job: Job, stage: str) -> None:
    supervised, finetune = stage in ("pretrain", "finetune"), stage == "finetune"
    options = {"join": supervised and job["--concat-data"], "supervised": supervised}
    task = job["--train-task-id"] if finetune and job["--train-task-id"] >= 0 else None
    name = job["--task-name"] if finetune else "task"
    data, held_out = job["--dataset"], job["--val-dataset"]
    job.set({"data": data if is_text(data) else [{"path": data_path(data, task=task, **options), "name": name}]})
    job.set({"eval_data": held_out and data_path(held_out, **options)})
    job.set({"overlong": "drop"} if stage in ("finetune", "reward", "feedback_learning") else {})


def _optimizer(job: Job, stage: str) -> None:
    style, warmup = job["--lr-decay-style"], job["--warmup-iters"]
    scripts = 0.02 if stage == "finetune" else 1  # their warm-up under a fraction
    keys: dict[str, Any] = {"schedule": style or "cosine", "no_decay": []}
    keys["warmup"] = int(warmup) if warmup >= 1 else warmup
    if "--warmup-iters" not in job.given:
        keys["warmup"] = scripts
    elif 0 < warmup < 1:
        job.differ("--warmup-iters is a fraction of the run; CPM-9G takes it as a count.", f"optim.warmup={scripts}")
    elif stage == "finetune":
        job.differ(
            "--warmup-iters is honoured; CPM-9G's fine-tuning takes 2% of the run if that is more.", "optim.warmup=0.02"
        )
    if style:
        floor = f"optim.schedule=cosine optim.min_lr={job.keys['optim.lr'] / 10:g}"
        job.differ("--lr-decay-style is honoured; CPM-9G always takes a cosine to a tenth.", floor)
    if job["--clip-grad"] == 0:
        job.differ("--clip-grad 0 turns clipping off; BMTrain would zero every gradient.", "optim.lr=0 optim.min_lr=0")
    if keys["schedule"] in ("linear", "cosine"):
        keys["decay_steps"] = job["--lr-decay-iters"]
    critic = {"critic.optim": "--critic-loss-scale"} if stage == "rlhf" else {}
    for section, flag in {"optim": "--actor-loss-scale", **critic}.items():
        job.set({f"{section}.{name}": value for name, value in keys.items()})
        job.set({f"{section}.min_lr": 0 if style else job.keys[f"{section}.lr"] / 10})
        job.set({f"{section}.weight_decay": job["--weight-decay"], f"{section}.clip": job["--clip-grad"]})
        if not job["--bf16"]:
            least, most = job["--min-loss-scale"], min(job["--max-loss-scale"], 2.0**100)
            initial = min(most, max(least, job[flag if flag in job.given else "--loss-scale"]))
            scale = {"initial": initial, "min": least, "max": most, "growth_interval": job["--loss-scale-steps"]}
            job.set({f"{section}.loss_scale": scale})


def _outputs(job: Job, stage: str) -> None:
    if job["--save"] or job["--save-name"]:
        job.set({"output": str(Path(job["--save"] or "runs", job["--save-name"] or ""))})
    job.set({"log.trackers": ["tensorboard"] * bool(job["--tensorboard"])})
    job.link("tensorboard", job["--tensorboard"])
    job.link("model", job["--save-model"])
    if "--save-iters" in job.table:
        job.set({"checkpoint.every": job["--save-iters"]})
    if stage == "simple_rlhf":
        job.set({"checkpoint.every": 0})
    if stage == "pretrain":
        job.link("metrics.jsonl", job["--log-dir"] and str(Path(job["--log-dir"], "metrics.jsonl")))
    if stage == "finetune" and job["--each-epoch-save"]:
        job.set({"checkpoint.every_epochs": 1})


def _restart(job: Job, stage: str) -> None:
    load, start = job["--load"] or "", job["--start-step"]
    number = re.search(r"(?:step-(\d+)/?|-(\d+)\.pt)$", load)
    if (job["--load-start-step"] or stage == "pretrain") and not start and number:
        earlier = config_of_run(load)
        start = int(number[1] or number[2]) + (earlier.start_step if earlier else 0)
    job.set({"start_step": start, "optim.state": load if job["--load-grad"] and load else None})
    if start and stage in (*RL.split(), "feedback_learning"):
        job.differ("--load becomes the reference too. To restart exactly, run the first command again.")
    if stage == "rlhf" and job.keys.get("optim.state") and Path(load, "critic").is_dir():
        job.set({"critic.model": str(Path(load, "critic")), "critic.optim.state": load})
    if start and "steps" in job.keys:
        if start >= job.keys["steps"]:
            raise InputError(f"--train-iters must be above the start step, {start}.")
        job.keys["steps"] -= start
    if load and Path(load).absolute().is_relative_to(Path(output := job.keys.get("output", "runs/none")).absolute()):
        job.set({"output": f"{output}-from-{start}"})
        job.differ(f"--load is inside the run folder, so this run goes to {job.keys['output']}.")


def _rlhf(job: Job, stage: str) -> None:
    reward = job["--load-reward"] and _checkpoint(job, job["--load-reward"])
    job.required["reward"] = ""
    job.set({"reward": reward and f"model:{reward}", "rl.reward_bias": -job["--avg-reward-bias"] or 0})
    if stage == "rlhf":
        job.set({"rl.entropy": max(0, job["--entropy-coef"])})
        return
    job.set({"critic.model": "head", "critic.optim.lr": job["--lr"]})
    twin_flags = {"--encode-max-length": "--sample-max-inp-length", "--generate-max-length": "--sample-max-length"}
    for flag, first in twin_flags.items():
        if flag in job.given:
            job.set({job.table[flag].becomes: min(job[flag], job.given.get(first, job[flag]))})
    job.set({"rollout.min_new_tokens": min(job.keys["rollout.min_new_tokens"], job.keys["rollout.max_new_tokens"])})
    if job["--ptx-loss-weight"]:
        job.set({"ptx.weight": job["--ptx-loss-weight"], "ptx.data": data_path(job["--dataset"], supervised=True)})


def _feedback(job: Job) -> None:
    kind = job["--feedback-learning-type"]
    if (method := _FEEDBACK.get(re.sub("[^a-z]", "", kind.lower()))) is None:
        raise InputError(f"--feedback-learning-type: '{kind}' is not RRHF, DPO or Stable_Alignment.")
    job.set({"method": method, f"{method}.candidates": job["--sample-num"]})
    weight = job["--feedback-weight"]
    if method == "rrhf":
        job.set({"rrhf.weight": weight, "rrhf.length_penalty": job["--length-penalty"]})
    elif method == "stable_alignment":
        job.set({"stable_alignment.weight": weight, "stable_alignment.margin": job["--stable-alignment-margin"]})
    elif weight <= 0:
        raise InputError("--feedback-weight must be above 0 for DPO.")
    else:
        sft_weight = 1 / weight if "--feedback-weight" in job.given else 0
        job.set({"dpo.beta": job["--dpo-beta"], "dpo.sft_weight": sft_weight})
