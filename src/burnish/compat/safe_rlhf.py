"""A stage of Safe-RLHF, from its command line or its `arguments.json`, as Burnish's keys."""

from burnish.compat.beaver import set_precision, set_rollouts, set_score_model
from burnish.compat.commands import Command, stage_of_script
from burnish.compat.datasets import TEMPLATE, sources_of
from burnish.compat.safe_rlhf_keys import COMMON, DPO, LAGRANGIAN, OFFLINE, OFFLOAD, PPO, SCHEDULES, SCORE
from burnish.compat.table import NO_LIMIT, Job, Key
from burnish.errors import InputError

TABLES = {
    "Every stage": COMMON,
    "SFT, reward, cost and DPO": OFFLINE,
    "Reward and cost": SCORE,
    "DPO": DPO,
    "PPO and PPO-Lag": PPO,
    "PPO-Lag": LAGRANGIAN,
}
# The stage `score` is a reward or a cost job that does not say which.
_STAGES = {"sft": OFFLINE, "dpo": OFFLINE + DPO, "ppo": PPO, "ppo_lag": PPO + LAGRANGIAN}
_STAGES |= dict.fromkeys(("reward", "cost", "score"), OFFLINE + SCORE)
_MODULES = {
    "safe_rlhf.finetune": "sft",
    "safe_rlhf.finetune.deepspeed": "sft",
    "safe_rlhf.values.reward": "reward",
    "safe_rlhf.values.cost": "cost",
    "safe_rlhf.values.score_lm": "reward",
    "safe_rlhf.algorithms.dpo": "dpo",
    "safe_rlhf.algorithms.ppo": "ppo",
    "safe_rlhf.algorithms.ppo_lag": "ppo_lag",
}
_OTHER_MODULES = {
    "*.finetune.huggingface sft-huggingface.sh": "burnish train method=sft chat_template=beaver model=MODEL data=DATA",
    "*.ppo_reward_shaping ppo-reward-shaping.sh": "burnish from safe-rlhf --module safe_rlhf.algorithms.ppo_lag ... "
    "--lambda_lr 0 --lambda_init WEIGHT (a fixed weight on the cost)",
    "*.evaluate.reward *.evaluate.cost": "burnish eval RUN data=DATA",
    "*.evaluate.* arena-evaluation.sh": "burnish eval method=ppo model=A eval.against=B reward=REWARD data=DATA",
    "*.serve.*": "burnish chat RUN",
}
# The first of these keys that a job has shows its stage.
_TELLING_KEYS = {"cost_model_name_or_path": "ppo_lag", "actor_model_name_or_path": "ppo", "scale_coeff": "dpo"}
_TELLING_KEYS |= {"lm_coef": "reward"} | {key.name: "score" for key in SCORE if key.name != "lm_coef"}
_TELLING_KEYS |= {"total_training_steps": "sft"}  # a whole dump, with none of the others


def stage_of(command: Command) -> str:
    if command.script:
        return stage_of_script(command.script.removesuffix(".main"), _MODULES, _OTHER_MODULES)
    if stage := next((stage for name, stage in _TELLING_KEYS.items() if name in command.names), None):
        return stage
    raise InputError(f"The job does not show its stage. Add --module and one of {', '.join(_MODULES)}.")


def keys_of(stage: str) -> list[Key]:
    return COMMON + _STAGES[stage]


def translate(job: Job, stage: str) -> None:
    online, accumulation = stage.startswith("ppo"), job["gradient_accumulation_steps"]
    if online and job["ptx_datasets"] and "total_training_steps" in job.given:
        accumulation = max(1, accumulation // 2)  # the trainer doubles it for PTX before it writes the dump
    job.copy_direct(job["log_type"])
    set_precision(job)
    per_step = job["per_device_train_batch_size"] * accumulation * _layout(job)
    _data(job, accumulation, {"unique": True} if online else {})
    _outputs(job, accumulation)
    if online:
        _ppo(job, per_step)
        if stage == "ppo_lag":
            _lagrangian(job, accumulation * job["update_iters"])
        return
    job.set({"method": stage if stage in ("sft", "dpo") else "reward", "batch_size": per_step, "overlong": "cut"})
    _optimizer(job, "optim", "")
    if job.keys["method"] == "reward":
        set_score_model(job)
        job.set({"reward_model.kind": None if stage == "score" else stage})
        job.required["reward_model.kind"] = (
            "Safe-RLHF's reward and cost jobs have the same keys. Add --module safe_rlhf.values.reward or "
            "--module safe_rlhf.values.cost, or set reward_model.kind to reward or cost."
        )


def _layout(job: Job) -> int:
    """Returns the number of devices."""
    if not job.devices:
        job.differ("The job does not say how many devices it had, so it is taken as one. --devices N says otherwise.")
    stage = job["zero_stage"]
    job.set({"parallel.data": job.devices or 1, "parallel.shard": ("none", "optimizer", "gradients", "full")[stage]})
    job.set({"parallel.offload": [part for part in OFFLOAD[job["offload"]] if part != "parameters" or stage == 3]})
    return job.devices or 1


def _data(job: Job, accumulation: int, settings: dict[str, bool]) -> None:
    job.set({"chat_template": TEMPLATE})
    job.set({"data": job["train_datasets"] and sources_of("train_datasets", job["train_datasets"], **settings)})
    if not job["need_eval"]:
        return
    if (job["eval_datasets"] is None) == (job["eval_split_ratio"] is None):
        raise InputError("need_eval takes exactly one of eval_datasets and eval_split_ratio.")
    job.set({"eval_data": job["eval_datasets"] and sources_of("eval_datasets", job["eval_datasets"], **settings)})
    by_step = job["eval_strategy"] == "steps"
    job.set({"eval.every": max(1, job["eval_interval"] // accumulation)} if by_step else {"eval.every_epochs": 1})
    job.set({"eval.split": job["eval_split_ratio"]})


def _outputs(job: Job, accumulation: int) -> None:
    job.set({"checkpoint.every": max(1, job["save_interval"] // accumulation), "checkpoint.keep": NO_LIMIT})
    job.set({"save_precision": ("bf16" if job["bf16"] else "fp16") if job["save_16bit"] else "fp32"})
    job.set({"log.trackers": [job["log_type"]]})
    job.link(job["log_type"], job["log_dir"])


def _optimizer(job: Job, section: str, prefix: str) -> None:
    style = job[f"{prefix}lr_scheduler_type"]
    keys = {"schedule": SCHEDULES[style], "warmup": 0 if style == "constant" else job[f"{prefix}lr_warmup_ratio"]}
    keys |= {"min_lr": 1e-7 * (style == "polynomial"), "no_decay": ["bias", "layernorm.weight"]}
    job.set({f"{section}.{name}": value for name, value in keys.items()})


def _ppo(job: Job, per_step: int) -> None:
    job.set({"method": "ppo", "rl.whiten": False, "rl.average": "sequence"})
    job.set({"rollout.max_new_tokens": job["max_length"], "rollout.top_k": 50})
    per_rollout = job["per_device_prompt_batch_size"] * job.keys["parallel.data"]
    set_rollouts(job, job["num_return_sequences"], per_step, per_rollout)
    _optimizer(job, "optim", "actor_")
    _optimizer(job, "critic.optim", "critic_")
    job.set({"reward": _scorer(job, "reward")})
    job.required["reward"] = ""
    if job["reward_critic_model_name_or_path"] != job["reward_model_name_or_path"]:
        job.set({"critic.model": job["reward_critic_model_name_or_path"]})


def _scorer(job: Job, kind: str) -> dict[str, object] | None:
    path = job[f"{kind}_model_name_or_path"]
    return {"source": f"model:{path}", "normalize": job[f"normalize_{kind}"]} if path else None


def _lagrangian(job: Job, updates: int) -> None:
    """Safe-RLHF moves the multiplier on each micro-batch, which makes `updates` for one batch."""
    if job["cost_critic_model_name_or_path"] not in (None, job["cost_model_name_or_path"]):
        raise InputError("cost_critic_model_name_or_path: the cost's critic starts from the cost model. Remove it.")
    job.set({"safety.cost": _scorer(job, "cost"), "safety.max_multiplier": job["lambda_max"] or NO_LIMIT})
    job.required["safety.cost"] = ""
    job.set({"safety.lr": job["lambda_lr"] * updates, "safety.delay": job["lambda_update_delay_steps"] // updates})
    job.set({"safety.window": job["episode_cost_window_size"] * job.keys["parallel.data"]})
