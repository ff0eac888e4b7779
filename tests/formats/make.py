"""`python make.py FOLDER [NAME...]` stores small runs in the installed Burnish's format, each with its continuation.

FOLDER must have `start/`, `rows.jsonl`, `pairs.jsonl` and `reward.py`, as the other formats' folders do.
"""

import json
import os
import shutil
import signal
import sys
import zlib
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import burnish
from burnish.training.trainer import Trainer

STORED, CONTINUED = 3, 5
COMMON = {"model": "start", "batch_size": 2, "device": "cpu", "precision": "fp32", "optim": {"lr": 0.01, "eps": 1e-5}}
COMMON |= {"checkpoint.keep": 1}
ONLINE = {"data": "rows.jsonl", "reward": "reward.py:checksum", "rollout.group_size": 2, "rollout.max_new_tokens": 3}
EVALUATED = {"eval_data": "rows.jsonl", "eval.limit": 2}
FINISHED = {
    "sft-lora": {"method": "sft", "data": "pairs.jsonl", "lora.rank": 2, "system_prompt": "Hi.", "eval.split": 0.3},
    "dpo-sharded": {"method": "dpo", "data": "pairs.jsonl", "parallel": {"data": 2, "shard": "full"}},
    "ppo": ONLINE | EVALUATED | {"method": "ppo", "rollout.eos_ids": [7]},
}
STOPPED = {
    "grpo-asynchronous": ONLINE | {"rollout.workers": 1, "rollout.max_staleness": 1},
    "grpo-mid-batch": ONLINE | {"kl": 0.1, "rollout.steps_per_round": 2, "rollout.passes": 2},
}


def stop_during(step, train_step=Trainer.train_step):
    def signalling(loop):
        if loop.step + 1 == step:
            os.kill(os.getpid(), signal.SIGINT)
        return train_step(loop)

    return patch.object(Trainer, "train_step", signalling)


def make_relative(run):
    """Takes this folder's place out of the files, and out of their checksums."""
    for file in (*run.rglob("*.yaml"), *run.rglob("*.json"), *run.rglob("*.jsonl")):
        file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))
    for file in (*run.glob("checkpoints/*/manifest.json"), *run.glob("burnish.json")):
        content = json.loads(file.read_text())
        for folder, names in {".": content["files"]}.items() if file.stem == "manifest" else content["files"].items():
            for name in names:
                data = (file.parent / folder / name).read_bytes()
                names[name] = f"{len(data)}:{zlib.crc32(data):08x}"
        file.write_text(json.dumps(content, indent=1))


def store(name):
    keys = COMMON | (FINISHED | STOPPED)[name] | {"output": name}
    with suppress(burnish.Interrupted), stop_during(STORED if name in STOPPED else 0):
        burnish.train(keys, steps=CONTINUED if name in STOPPED else STORED)
    for left_out in (".lock", "report.html"):
        Path(name, left_out).unlink()
    copy = shutil.copytree(name, f"{name}.stored")
    outcome = burnish.train(keys, steps=CONTINUED)
    metrics = [{key: value for key, value in line.items() if key != "seconds"} for line in outcome.metrics]
    Path(f"{name}.json").write_text(json.dumps({"metrics": metrics, "evaluations": outcome.evaluations}) + "\n")
    shutil.rmtree(name)
    make_relative(Path(copy).rename(name))


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    for name in sys.argv[2:] or FINISHED | STOPPED:
        store(name)
