"""The flags of CPM-9G's training scripts on BMTrain."""

import re
from pathlib import Path
from typing import Any

from burnish.compat.specs import write_spec
from burnish.compat.table import Job, Key, count, derived, idle, same
from burnish.errors import InputError, suggest
from burnish.training.run_folder import config_of_run

STAGES = ("pretrain", "finetune", "reward", "rlhf", "simple_rlhf", "feedback_learning")
_FEEDBACK = {"rrhf": "rrhf", "dpo": "dpo", "stablealignment": "stable_alignment"}
_STYLES = ("noam", "constant", "linear", "cosine", "exponential")
LAYERS = {"project_q": "q_proj", "project_k": "k_proj", "project_v": "v_proj", "attention_out": "o_proj"}
LAYERS |= {"w_0": "gate_proj", "w_1": "up_proj", "w_out": "down_proj"}
_RL, _BY_EPOCH = "rlhf simple_rlhf", "finetune simple_rlhf"

KEYS = [
    derived("--model-config", None, "model"),
    derived("--vocab", None, "model"),
    derived("--load", None, "model", "a `.pt` file, or a Burnish run or checkpoint. Without it the weights are random"),
    derived("--load-delta", None, "model", "Burnish's own flag: a LoRA delta file, on top of --load"),
    derived("--dataset", "dataset.json", "data", "a mixture file, a binary dataset or any file of rows"),
    derived("--val-dataset", None, "eval_data", "if given"),
    idle("--platform-config", "platform_config.json", "it describes the cluster"),
    derived("--load-grad", False, "optim.state", "from the Burnish checkpoint in --load"),
    derived("--start-step", 0, "start_step steps", least=0),
    derived("--load-start-step", False, "start_step", "pretrain does so anyway"),
    derived("--save", None, "output"),
    derived("--save-name", None, "output", "a folder in --save"),
    derived("--save-model", None, "log.links"),
    derived("--tensorboard", None, "log.trackers log.links"),
    same("--inspect-iters", 1000, "log.statistics_every"),
    count(
        "--batch-size",
        32,
        "batch_tokens batch_size",
        "rows of --max-length tokens in pretrain and finetune, else groups",
    ),
    same("--max-length", 512, "max_length"),
    count("--train-iters", 10**6, "steps", "finetune and simple_rlhf count epochs"),
    count("--gradient-accumulation-steps", 1, "batch_tokens batch_size"),
    same("--seed", 1234, "seed"),
    same("--lr", 1e-4, "optim.lr"),
    derived("--lr-decay-style", None, "optim.schedule", "if not given, the scripts' cosine to a tenth", kind=_STYLES),
    derived("--warmup-iters", 0.01, "optim.warmup", least=0),
    count("--lr-decay-iters", None, "optim.decay_steps"),
    same("--weight-decay", 0.01, "optim.weight_decay", "on all parameters"),
    same("--clip-grad", 1.0, "optim.clip"),
    derived("--loss-scale", 65536.0, "optim.loss_scale.initial"),
    derived("--loss-scale-steps", 1024, "optim.loss_scale.growth_interval"),
    derived("--min-loss-scale", 1.0, "optim.loss_scale.min"),
    derived("--max-loss-scale", float("inf"), "optim.loss_scale.max"),
    derived("--bf16", False, "precision", "otherwise fp16"),
    derived("--offload", False, "parallel.offload"),
    idle("--flash", "none", "a kernel switch", kind=("none", "1d", "triton", "cuda")),
    count("--tp", 1, "parallel.tensor"),
    derived("--concat-data", False, "data", "joins neighbouring records into one dialogue, in pretrain and finetune"),
    derived("--new-bmt", False, "recompute"),
    count("--save-iters", 1000, "checkpoint.every", only="pretrain feedback_learning"),
    derived("--log-dir", None, "log.links", only="pretrain"),
    idle("--worker-name", None, "a label", only="pretrain"),
    count("--epoch", 1, "epochs", only=_BY_EPOCH),
    derived("--task-name", "task", "data.name", only="finetune"),
    same("--save-epochs", 1, "checkpoint.every_epochs", only=_BY_EPOCH),
    same("--save-steps", 0, "checkpoint.every", only="finetune"),
    same("--drop-last", False, "drop_last", only="finetune"),
    derived("--each-epoch-save", False, "checkpoint.every_epochs", only="finetune"),
    derived("--train-task-id", -1, "data", "one task of a mixture, counted from 0", only="finetune"),
    derived("--delta-tuning", False, "lora"),
    derived("--delta-type", None, "lora", "only lora; PEFT has none of the others for this network"),
    derived("--lora-r", 8, "lora.rank"),
    derived("--lora-alpha", 8.0, "lora.alpha"),
    derived("--lora-dropout", 0.0, "lora.dropout"),
    derived("--lora-layer", ["project_q", "project_k"], "lora.targets"),
    derived("--save-origin-model", False, "lora.save_base"),
    derived("--load-all", None, "model", "as --load, with a score head", only="reward"),
    derived("--load-reward", None, "reward", only=_RL),
    derived("--avg-reward-bias", 0.0, "rl.reward_bias", "subtracted", only=_RL),
    same("--actor-lr", 1e-5, "optim.lr", only="rlhf"),
    same("--critic-lr", 1e-6, "critic.optim.lr", only="rlhf"),
    derived("--actor-loss-scale", 65536.0, "optim.loss_scale.initial", only="rlhf"),
    derived("--critic-loss-scale", 65536.0, "critic.optim.loss_scale.initial", only="rlhf"),
    same("--actor-delay-step", 0, "critic.head_start", only="rlhf"),
    derived("--entropy-coef", -1.0, "rl.entropy", "below 0 is off", only="rlhf"),
    count("--sample-batch-size", 32, "rollout.steps_per_round", only="simple_rlhf"),
    same("--sample-min-length", 20, "rollout.min_new_tokens", only="simple_rlhf"),
    same("--sample-max-length", 64, "rollout.max_new_tokens", only="simple_rlhf"),
    same("--sample-max-inp-length", 1024, "rollout.max_prompt_tokens", only="simple_rlhf"),
    same("--sample-temperature", 1.0, "rollout.temperature", only="simple_rlhf"),
    same("--sample-repetition-penalty", 1.05, "rollout.repetition_penalty", only="simple_rlhf"),
    count(
        "--encode-max-length",
        1024,
        "rollout.max_prompt_tokens",
        "if given, the lower of the two holds",
        only="simple_rlhf",
    ),
    count("--generate-max-length", 64, "rollout.max_new_tokens", "the same", only="simple_rlhf"),
    same("--value-loss-weight", 0.1, "critic.weight", only="simple_rlhf"),
    derived("--ptx-loss-weight", 0.001, "ptx.weight", "on the outputs in --dataset", only="simple_rlhf"),
    derived(
        "--feedback-learning-type",
        "RRHF",
        "method",
        "RRHF, DPO or Stable Alignment, in any spelling",
        only="feedback_learning",
    ),
    derived("--sample-num", 6, "rrhf.candidates stable_alignment.candidates dpo.candidates", only="feedback_learning"),
    derived(
        "--feedback-weight",
        1.0,
        "rrhf.weight stable_alignment.weight dpo.sft_weight",
        "under DPO, if given, its inverse",
        only="feedback_learning",
    ),
    derived("--length-penalty", 1.0, "rrhf.length_penalty", only="feedback_learning"),
    derived("--dpo-beta", 1.0, "dpo.beta", only="feedback_learning"),
    derived("--stable-alignment-margin", 1.0, "stable_alignment.margin", only="feedback_learning"),
]


def keys_of(stage: str) -> list[Key]:
    if stage not in STAGES:
        raise InputError(f"bmtrain: '{stage}' is no stage. {suggest(stage, STAGES)}")
    return [key for key in KEYS if not key.scopes or stage in key.scopes]


def translate(job: Job, stage: str) -> None:
    job.copy_direct(stage)
    if stage == "rlhf" and "--lr" in job.given and "--actor-lr" not in job.given:
        job.set({"optim.lr": job["--lr"]})
    job.set(
        {
            "precision": "bf16" if job["--bf16"] else "fp16",
            "recompute": not job["--new-bmt"],
            "checkpoint.keep": 10**6 if stage not in ("reward", "rlhf") else None,
        }
    )
    job.set({"method": {"finetune": "sft", "rlhf": "ppo", "simple_rlhf": "ppo"}.get(stage, stage)})
    job.set({} if stage == "pretrain" else {"chat_template": "none"})
    _model(job, stage)
    _batches(job, stage)
    _data(job, stage)
    _optimizer(job, stage)
    _outputs(job, stage)
    _restart(job, stage)
    if stage in _RL.split():
        _rlhf(job, stage)
    elif stage == "feedback_learning":
        _feedback(job)


def _checkpoint(job: Job, path: str | None, delta: str | None = None) -> str | None:
    """A Burnish run is taken as it is. Anything else needs the model's JSON and vocabulary."""
    if path and not path.endswith(".pt") and not delta:
        return path
    if not job["--model-config"] or not job["--vocab"]:
        if path:
            raise InputError(f"{path} needs --model-config and --vocab.")
        return None
    alpha = job["--lora-alpha"] if delta or (path and "--lora-alpha" in job.given) else None
    return write_spec(
        "cpm9g", config=job["--model-config"], vocab=job["--vocab"], weights=path, delta=delta, alpha=alpha
    )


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
        job.set(
            {"lora.rank": job["--lora-r"], "lora.alpha": job["--lora-alpha"], "lora.dropout": job["--lora-dropout"]}
        )
        job.set({"lora.targets": targets, "lora.save_base": job["--save-origin-model"]})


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
    job.set({"epochs": job["--epoch"]} if stage in _BY_EPOCH.split() else {"steps": job["--train-iters"]})
    if stage == "simple_rlhf":
        job.set({"rollout.steps_per_round": max(1, round(job["--sample-batch-size"] * data * job["--tp"] / size))})


def _data(job: Job, stage: str) -> None:
    supervised, finetune = stage in ("pretrain", "finetune"), stage == "finetune"
    options = {"join": supervised and job["--concat-data"], "supervised": supervised}
    task = job["--train-task-id"] if finetune and job["--train-task-id"] >= 0 else None
    name = job["--task-name"] if finetune else "task"
    job.set({"data": [{"path": write_spec("bmtrain", path=job["--dataset"], task=task, **options), "name": name}]})
    job.set({"data": job["--dataset"]} if job["--dataset"].endswith((".txt", ".md")) else {})
    job.set({"eval_data": job["--val-dataset"] and write_spec("bmtrain", path=job["--val-dataset"], **options)})
    job.set({"overlong": "drop"} if stage in ("finetune", "reward", "feedback_learning") else {})


def _optimizer(job: Job, stage: str) -> None:
    style, warmup = job["--lr-decay-style"], job["--warmup-iters"]
    scripts = 0.02 if stage == "finetune" else 1  # their warm-up under a fraction
    keys: dict[str, Any] = {
        "schedule": style or "cosine",
        "no_decay": [],
        "warmup": int(warmup) if warmup >= 1 else warmup,
    }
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
    for section, own in {
        "optim": "--actor-loss-scale",
        **({"critic.optim": "--critic-loss-scale"} if stage == "rlhf" else {}),
    }.items():
        job.set({f"{section}.{name}": value for name, value in keys.items()})
        job.set({f"{section}.min_lr": 0 if style else job.keys[f"{section}.lr"] / 10})
        job.set({f"{section}.weight_decay": job["--weight-decay"], f"{section}.clip": job["--clip-grad"]})
        if not job["--bf16"]:
            least, most = job["--min-loss-scale"], min(job["--max-loss-scale"], 2.0**100)
            initial = min(most, max(least, job[own if own in job.given else "--loss-scale"]))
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
    if (
        (job["--load-start-step"] or stage == "pretrain")
        and not start
        and (number := re.search(r"(?:step-(\d+)/?|-(\d+)\.pt)$", load))
    ):
        earlier = config_of_run(load)
        start = int(number[1] or number[2]) + (earlier.start_step if earlier else 0)
    job.set({"start_step": start, "optim.state": load if job["--load-grad"] and load else None})
    if start and stage in (*_RL.split(), "feedback_learning"):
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
    job.required.append("reward")
    job.set({"reward": reward and f"model:{reward}", "rl.reward_bias": -job["--avg-reward-bias"] or 0})
    if stage == "rlhf":
        job.set({"rl.entropy": max(0, job["--entropy-coef"])})
        return
    job.set({"critic.model": "head", "critic.optim.lr": job["--lr"]})
    for flag, first in (
        ("--encode-max-length", "--sample-max-inp-length"),
        ("--generate-max-length", "--sample-max-length"),
    ):
        if flag in job.given:
            job.set({job.table[flag].becomes: min(job[flag], job.given.get(first, job[flag]))})
    job.set({"rollout.min_new_tokens": min(job.keys["rollout.min_new_tokens"], job.keys["rollout.max_new_tokens"])})
    if job["--ptx-loss-weight"]:
        job.set(
            {
                "ptx.weight": job["--ptx-loss-weight"],
                "ptx.data": write_spec("bmtrain", path=job["--dataset"], supervised=True),
            }
        )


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
        job.set(
            {"dpo.beta": job["--dpo-beta"], "dpo.sft_weight": 1 / weight if "--feedback-weight" in job.given else 0}
        )
