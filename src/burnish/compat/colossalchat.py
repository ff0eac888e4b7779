"""The flags of ColossalChat's `rl_example.py`."""

import json
import os
import re
from pathlib import Path

from burnish.compat.commands import Command, stage_of_script
from burnish.compat.table import NO_LIMIT, Job, Key, count, derived, idle, same
from burnish.errors import InputError

_ALGORITHMS = ("GRPO", "DAPO", "GRPO-DUMMY-TEST", "REINFORCE_PPB", "RLOO")
_SYSTEM_PROMPTS = {
    "boxed": "Please reason step by step, and put your final answer within \\boxed{}.",
    "think_answer_tags": "Reason inside <think></think>, then give only the result inside <answer></answer>.",
    "code": "Solve the task in Python, and end with the whole program in a ```python block.",
}
_PIECES, _RAY = "it only sizes pieces of work, and changes no result", "Ray chooses it"

KEYS = [
    same("-m --model", "Qwen/Qwen2.5-7B", "model"),
    same("-d --dataset", "data.jsonl", "data"),
    derived("-ed --eval-dataset", None, "eval_data", "the tasks are evaluated together"),
    derived("-p --project", "GRPO", "output log.project"),
    same("-e --num-episodes", 1, "epochs"),
    count("-t --num-trainers", 2, "parallel.data batch_size"),
    count("-i --num-inferencer", 2, "rollout.workers rollout.steps_per_round"),
    same("-g --num-generations", 8, "rollout.group_size"),
    count("-ibs --inference-batch-size", 64, "rollout.steps_per_round"),
    idle("-imbs --inference-microbatch-size", 8, _PIECES),
    count("-tbs --train-batch-size", 32, "batch_size"),
    idle("-tMbs --train-minibatch-size", 8, _PIECES),
    count("-tmbs --train-microbatch-size", 2, "micro_tokens", "as that many sequences of full length"),
    count("-tp --tensor-parallel-size", 1, "parallel.tensor"),
    count("-pp --pipeline-parallel-size", 1, "parallel.pipeline"),
    derived("-zero --zero-stage", 0, "parallel.shard", kind=(0, 1, 2)),
    same("-ptp --producer-tensor-parallel-size", 1, "rollout.tensor"),
    derived("-b --backend", "transformers", "rollout.engine", kind=("transformers", "vllm")),
    same("-temp --temperature", 1.0, "rollout.temperature", "it moves to 0.9 over the first epoch"),
    derived("-topk --top-k", None, "rollout.top_k", "by default 50 with transformers, and off with vllm", kind=int),
    same("-topp --top-p", 1.0, "rollout.top_p"),
    derived("-s --system-prompt", None, "system_prompt"),
    same("-mnt --max-new-tokens", 3584, "rollout.max_new_tokens"),
    same("-mpt --max-prompt-tokens", 512, "rollout.max_prompt_tokens", "a longer prompt is dropped, not cut"),
    derived("-a --algo", "GRPO", "rl rollout.engine", kind=_ALGORITHMS),
    same("-lr --learning-rate", 1e-6, "optim.lr"),
    derived("-kl --kl-coeff", 0.01, "kl"),
    derived("-rt --reward-type", "think_answer_tags", "reward", kind=tuple(_SYSTEM_PROMPTS)),
    derived("-ei --eval-interval", -1, "eval.every"),
    count("-si --save-interval", 100, "checkpoint.every", "rollout batches become steps"),
    derived("-sd --save-dir", "./model", "output"),
    derived("-esd --eval-save-dir", None, "log.links", "if given"),
    derived("-rsd --rollout-save-dir", None, "log.links", "if given"),
    derived("-nb --n-behind", 0, "rollout.max_staleness", least=0),
    derived(
        "-cp --checkpoint-path",
        None,
        "model optim.state",
        "a run resumes by itself; this starts a new one from another folder",
    ),
    derived("-cv --code-verifier-api-url", None, "reward"),
    derived("--enable_profiling", False, "rollout.min_new_tokens", "with vllm. The trace is always on"),
    idle("--ray_dir", None, _RAY),
    derived("--master_address", None, "cluster.address", "the head of a running Ray cluster, at port 6379"),
    idle("--master_port", 29506, _RAY),
]
TABLES = {"": KEYS}
_TRAIN = "burnish train model=MODEL data=DATA"
_OTHER_SCRIPTS = {
    "train_sft.*": f"{_TRAIN} method=sft",
    "lora_finetune.py": f"{_TRAIN} method=sft lora.rank=8",
    "train_rm.*": f"{_TRAIN} method=reward",
    "train_dpo.*": f"{_TRAIN} method=dpo",
    "train_orpo.*": f"{_TRAIN} method=dpo dpo.variant=orpo",
    "train_kto.*": f"{_TRAIN} method=kto",
    "train_ppo.*": f"{_TRAIN} method=ppo reward=model:REWARD_MODEL",
    "train_grpo.*": f"{_TRAIN} method=grpo",
    "prepare_*": "burnish check model=MODEL data=FILE method=sft (rows need no preparing)",
    "inference.py": "burnish chat RUN",
    "visualization.py profile_grpo.py": "burnish timeline",
}


def stage_of(command: Command) -> str:
    if not command.script and "pretrain" in command.names:
        raise InputError(
            "--pretrain is a flag of train_sft.py and its kin, which do not translate. "
            f"Run: {_TRAIN} method=sft (or reward, dpo, ppo)"
        )
    return stage_of_script(command.script or "rl_example.py", {"rl_example.py": "rl"}, _OTHER_SCRIPTS)


def keys_of(_stage: str) -> list[Key]:
    return KEYS


def translate(job: Job, _stage: str) -> None:
    job.copy_direct()
    if job.devices:
        raise InputError("--devices: ColossalChat's own -t and -i say how many devices there are.")
    job.set({"method": "grpo", "precision": "bf16", "recompute": True, "seed": 42, "drop_last": True})
    steps_per_round = _batches(job)
    _sampling(job)
    _algorithm(job)
    _reward(job)
    job.set({"optim.schedule": "cosine", "optim.min_lr": job["--learning-rate"] / 10, "optim.betas": [0.9, 0.999]})
    job.set({"optim.weight_decay": 0.01, "optim.no_decay": []})
    job.set({"optim.hold": steps_per_round, "optim.decay_epochs": 4 if job["--num-episodes"] > 4 else None})
    _outputs(job, steps_per_round)


def _batches(job: Job) -> int:
    """Returns the steps of one rollout batch."""
    tensor, pipeline = job["--tensor-parallel-size"], job["--pipeline-parallel-size"]
    data, rest = divmod(job["--num-trainers"], tensor * pipeline)
    if rest:
        raise InputError(f"-t must be a multiple of -tp x -pp, which is {tensor * pipeline}.")
    per_step = job["--train-batch-size"] * data
    steps, rest = divmod(job["--num-inferencer"] * job["--inference-batch-size"], per_step)
    if rest:
        raise InputError(
            f"-i x -ibs must be a multiple of the {per_step} prompts of a step, which is -tbs per data rank."
        )
    length, behind = job["--max-prompt-tokens"] + job["--max-new-tokens"], job["--n-behind"]
    job.set({"parallel.data": data, "parallel.tensor": tensor, "parallel.pipeline": pipeline, "batch_size": per_step})
    job.set({"parallel.shard": ("none", "optimizer", "gradients")[job["--zero-stage"]], "max_length": length})
    job.set({"micro_tokens": max(1, job["--train-microbatch-size"] // pipeline) * length})
    job.set({"rollout.workers": job["--num-inferencer"], "rollout.steps_per_round": steps})
    job.set({"rollout.max_staleness": behind and (behind + 1) * steps - 1})
    job.set({"cluster.address": job["--master_address"] and f"{job['--master_address']}:6379"})
    return steps


def _sampling(job: Job) -> None:
    vllm, top_k = job["--backend"] == "vllm", job["--top-k"]
    job.set({"rollout.engine": "dummy" if job["--algo"] == "GRPO-DUMMY-TEST" else "vllm" if vllm else "builtin"})
    job.set({"rollout.top_k": (0 if vllm else 50) if top_k is None else max(0, top_k)})
    job.set({"rollout.final_temperature": 0.9, "rollout.temperature_epochs": 1})
    job.set({"rollout.allow_long": os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN") == "1"})
    job.set({"rollout.min_new_tokens": job["--max-new-tokens"] if vllm and job["--enable_profiling"] else 0})
    job.set({"system_prompt": job["--system-prompt"] or _SYSTEM_PROMPTS[job["--reward-type"]]})


def _algorithm(job: Job) -> None:
    algorithm = job["--algo"]
    job.set({"kl": job["--kl-coeff"], "rl.average": "sequence", "rl.truncated_reward": 0})
    if algorithm == "DAPO":
        job.set({"rl.average": "token", "rl.clip_high": 0.28, "rl.scale_eps": 1e-4})
        job.set({"rl.refill": 10, "rl.truncated": "mask"})
        job.set({"rl.length_penalty": 10, "rl.length_buffer": max(1, min(1024, job["--max-new-tokens"] // 4))})
        if "--kl-coeff" not in job.given:
            job.set({"kl": 0})
        elif job["--kl-coeff"]:
            job.differ("-kl is honoured; ColossalChat's DAPO ignores it.", "kl=0")
    elif algorithm == "RLOO":
        job.set({"rl.baseline": "leave_one_out", "rl.scale": False})
    elif algorithm == "REINFORCE_PPB":
        job.set({"rl.scale": False, "rl.kl_in": "reward", "rl.whiten": True})
    else:
        job.set({"rl.scale_eps": 1e-4})


def _reward(job: Job) -> None:
    kind = job["--reward-type"]
    if kind != "code":
        job.set({"reward": {"source": "boxed" if kind == "boxed" else "think_answer", "weight": 10, "loose": True}})
        job.set({"rollout.stop": None if kind == "boxed" else ["</answer>"]})
    elif url := job["--code-verifier-api-url"]:
        job.set({"reward": {"source": url, "weight": 10, "protocol": "code"}})
    else:
        raise InputError("-rt code needs -cv, the URL of the code verifier.")


def _outputs(job: Job, steps_per_round: int) -> None:
    project = job["--project"].replace(" ", "_")
    output, every = Path(job["--save-dir"], project), job["--save-interval"] * steps_per_round
    job.set({"output": str(output), "log.trackers": ["wandb"], "log.project": job["--project"]})
    job.set({"checkpoint.every": every, "checkpoint.every_epochs": 1, "checkpoint.keep": NO_LIMIT})
    checkpoint = job["--checkpoint-path"]
    if checkpoint and not Path(checkpoint).absolute().is_relative_to(output.absolute()):
        step = re.search(r"step-(\d+)/?$", checkpoint)
        job.set({"model": checkpoint, "optim.state": checkpoint, "start_step": step and int(step[1])})
        job.differ("-cp is outside this run's folder, so a new run starts from it, and it is the reference too.")
    for name, folder in (("eval.jsonl", job["--eval-save-dir"]), ("samples.jsonl", job["--rollout-save-dir"])):
        job.link(name, folder and str(Path(folder, f"{project}.jsonl")))
    if job["--eval-interval"] > 0 and job["--eval-dataset"]:
        try:
            tasks = [{"path": path, "name": name} for name, path in json.loads(job["--eval-dataset"]).items()]
        except (ValueError, AttributeError) as error:
            raise InputError("""-ed should be JSON, as in '{"task": "file.jsonl"}'.""") from error
        job.set({"eval_data": tasks, "eval.every": job["--eval-interval"], "eval.temperature": 0.6})
