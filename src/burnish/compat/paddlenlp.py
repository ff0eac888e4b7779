"""PaddleNLP's configs: which script one is for, and those of SFT, DPO and reward models as Burnish's keys."""

import math
import re
from pathlib import Path
from typing import Any

from burnish.compat.beaver import set_score_model
from burnish.compat.commands import Command, stage_of_script
from burnish.compat.datasets import TEMPLATE, sources_of
from burnish.compat.paddlenlp_keys import DPO, LEGACY_REWARD, LEGACY_RL, LORA, OFFLINE, PAIRS, REWARD, RL, SFT, TRAINER
from burnish.compat.paddlenlp_rl import translate_rl
from burnish.compat.paddlenlp_trainer import set_optimizer, set_template, set_trainer
from burnish.compat.specs import OWN_TEMPLATE_OR_NONE
from burnish.compat.table import Job, Key
from burnish.errors import InputError

TABLES = {
    "Every script": TRAINER,
    "PPO, GRPO and REINFORCE++": RL,
    "RL on named datasets": LEGACY_RL,
    "SFT, DPO and reward models": OFFLINE,
    "SFT and DPO": LORA,
    "SFT": SFT,
    "DPO and reward models on files of pairs": PAIRS,
    "DPO": DPO,
    "Reward models on files of pairs": REWARD,
    "Reward models on named datasets": LEGACY_REWARD,
}
_STAGES = {
    "rl": RL,
    "sft": OFFLINE + LORA + SFT,
    "dpo": OFFLINE + LORA + PAIRS + DPO,
    "reward": OFFLINE + PAIRS + REWARD,
    "legacy_reward": OFFLINE + LEGACY_REWARD,
}
_SCRIPTS = {"run_rl.py": "rl", "run_ppo.py": "rl", "run_finetune.py": "sft", "run_dpo.py": "dpo"}
_SCRIPTS |= {"run_reward.py": "reward"}
_OTHER_SCRIPTS = {
    "run_pretrain*.py": "burnish train method=pretrain model=MODEL data=TEXT",
    "run_kto.py": "burnish train method=kto model=MODEL data=ROWS (each with prompt, completion and label)",
    "run_embedding.py": "burnish train method=reward model=MODEL data=PAIRS (a ranker; there are no embedding models)",
    "run_quantization.py": "burnish export RUN FOLDER (and quantise that with another tool)",
    "merge_lora_params.py": "burnish export RUN FOLDER --merge (for an adapter that Burnish trained)",
    "predictor.py flask_server.py": "burnish chat RUN",
    "*reward_server.py": "burnish serve REWARD",
    "gsm8k_processor.py": "burnish train model=MODEL data=openai/gsm8k data.subset=main",
}
# The first of these keys that a config has shows its script.
_TELLING_KEYS = {
    "actor_model_name_or_path rl_algorithm reward_model_name_or_path reward_server": "run_rl.py",
    "input_dir": "run_pretrain.py",
    "max_query_len": "run_embedding.py",
    "do_ptq do_gptq do_qat": "run_quantization.py",
    "desirable_weight undesirable_weight": "run_kto.py",
    "train_datasets process_reward": "run_reward.py",
    "dataset_name_or_path": "run_finetune.py",
    "loss_type dpo_loss_type dpo_beta": "run_dpo.py",
}
# DPO's, KTO's and a reward model's may have the same keys. Then a word of the file's name tells.
_TELLING_WORDS = {"dpo": "run_dpo.py", "kto": "run_kto.py", "rm": "run_reward.py", "reward": "run_reward.py"}


def stage_of(command: Command) -> str:
    stage = stage_of_script(command.script or _script_of(command), _SCRIPTS, _OTHER_SCRIPTS)
    return "legacy_reward" if stage == "reward" and "train_datasets" in command.names else stage


def _script_of(command: Command) -> str:
    for names, script in _TELLING_KEYS.items():
        if command.names & set(names.split()):
            return script
    words = re.findall("[a-z]+", command.file.stem.lower()) if command.file else []
    if len(scripts := {_TELLING_WORDS[word] for word in words if word in _TELLING_WORDS}) == 1:
        return scripts.pop()
    raise InputError(
        f"The job does not show its script. Name one of {', '.join(_SCRIPTS)}, "
        "as in: burnish from paddlenlp run_dpo.py FILE"
    )


def keys_of(stage: str) -> list[Key]:
    return TRAINER + _STAGES[stage]


def translate(job: Job, stage: str) -> None:
    if stage == "rl":
        translate_rl(job)
        return
    job.copy_direct(job["loss_type"] if stage == "dpo" else "")
    job.set({"method": stage.removeprefix("legacy_"), "chat_template": "none"})
    if stage == "sft":
        job.set({"chat_template": OWN_TEMPLATE_OR_NONE, "from_scratch": not job["continue_training"]})
        if job["chat_template"]:
            set_template(job, "model_name_or_path")
    elif stage == "dpo":
        _dpo(job)
    elif stage == "legacy_reward":
        job.set({"chat_template": TEMPLATE, "overlong": "cut"})
        set_score_model(job)
    replicas = set_trainer(job, lambda split: _sources(job, stage, split))
    rows = job["per_device_train_batch_size"] * job["gradient_accumulation_steps"] * replicas
    packed = stage == "dpo" or (stage != "legacy_reward" and job["zero_padding"])
    job.set({"batch_tokens": rows * job.keys["max_length"]} if packed else {"batch_size": rows})
    set_optimizer(job)
    if stage in ("sft", "dpo") and job["lora"]:
        _lora(job, plus=stage == "dpo" and job["rslora_plus"])


def _sources(job: Job, stage: str, split: str) -> Any:
    if stage == "legacy_reward":
        name = "train_datasets" if split == "train" else "eval_datasets"
        return job[name] and sources_of(name, job[name])
    if stage != "sft":
        return job[f"{split}_dataset_path"]
    if not (name := job["dataset_name_or_path"]):
        return None
    # The folder may hold other scripts' files too, such as DPO's train.jsonl.
    part = next((path for path in (Path(name, f"{split}.json"), Path(name, split)) if path.exists()), None)
    return str(part) if part else [{"path": name, "split": split}]


def _dpo(job: Job) -> None:
    loss = job["loss_type"]
    if loss != "orpo" and job["pref_loss_ratio"] != 1:
        raise InputError("pref_loss_ratio: the preference loss has the weight 1. Divide sft_loss_ratio by yours.")
    if job["reference_free"] and loss == "sigmoid":
        raise InputError("reference_free: the sigmoid loss always has a reference. The loss_type simpo has none.")
    job.set({"dpo.variant": "dpo" if loss == "sigmoid" else loss})
    job.set({"dpo.beta": job["pref_loss_ratio" if loss == "orpo" else "beta"]})


def _lora(job: Job, *, plus: bool) -> None:
    rank, ratio = job["lora_rank"], 4 if plus else job["lora_plus_scale"]
    scale = 4 / math.sqrt(rank) if plus or job["rslora"] else 2
    job.set({"lora.rank": rank, "lora.alpha": scale * ratio * rank})
    if ratio != 1:
        job.differ(f"LoRA+'s learning rate for B becomes a lora.alpha {ratio:g} times as large, which trains alike.")
