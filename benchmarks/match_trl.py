"""Burnish's loss and gradients beside TRL's, on one batch and one set of weights: `match_trl.py DATA`."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from workloads import MODEL, Row

from burnish.config.loading import load_config
from burnish.observe.trace import Trace
from burnish.training.job import Job
from burnish.training.loaded import LoadedJob

BATCH, TOLERANCE = 3, 1e-3


def batch_rows(method: str, data: Path) -> list[Row]:
    def turn(role: str, text: str) -> list[Row]:
        return [{"role": role, "content": text}]

    lines = (data / "qa_feedback" / "dev_feedback.jsonl").read_text(encoding="utf-8").splitlines()[:BATCH]
    sides = ("completion",) if method == "sft" else ("chosen", "rejected")
    return [
        {"prompt": turn("user", row["question"])}
        | {side: turn("assistant", row[f"prediction {number}"]) for number, side in enumerate(sides, 1)}
        for row in map(json.loads, lines)
    ]


def token_row(row: Row) -> Row:
    """TRL's own tokens, since it also trains on the line break after a turn's stop token."""
    if "completion_mask" not in row:
        return row
    return {**row, "labels": [i if m else -100 for i, m in zip(row["input_ids"], row["completion_mask"], strict=True)]}


def compare(method: str, data: Path, output: str) -> bool:
    kind = {"sft": "SFT", "reward": "Reward", "dpo": "DPO"}[method]
    settings: dict[str, Any] = {"model_init_kwargs": {"dtype": "float32"}, "use_cpu": True, "bf16": False}
    settings |= {"gradient_checkpointing": False, "per_device_train_batch_size": BATCH, "report_to": "none"}
    arguments = getattr(trl, f"{kind}Config")(output_dir=output, max_length=None, **settings)
    rows = Dataset.from_list(batch_rows(method, data))
    trainer = getattr(trl, f"{kind}Trainer")(model=MODEL, args=arguments, train_dataset=rows)
    torch.manual_seed(0)
    for weight in trainer.model.parameters():  # at its reference, DPO's loss would be ln 2 whatever the formula
        weight.data += 1e-3 * torch.randn_like(weight)
    peer_loss = trainer.compute_loss(trainer.model.train(), next(iter(trainer.get_train_dataloader())))
    peer_loss.backward()

    keys = {"method": method, "model": MODEL, "batch_size": BATCH, "device": "cpu", "precision": "fp32"}
    job = Job(load_config({**keys, "data": [token_row(row) for row in trainer.train_dataset]}))
    run = LoadedJob(job, Trace())
    model = run.policy.model
    model.network.load_state_dict(trainer.model.state_dict())
    batch, _, _ = run.batches.next(1)
    loss = run.algorithm.backward(batch, 1)["loss"]

    theirs = {name: weight.grad.double() for name, weight in trainer.model.named_parameters()}
    error = sum((weight.grad - theirs[name]).square().sum() for name, weight in model.trainable().items())
    relative = float(error / sum(gradient.square().sum() for gradient in theirs.values())) ** 0.5
    print(f"| {method} | {loss:.6f} | {peer_loss.item():.6f} | {relative:.1e} |", flush=True)
    return abs(loss - peer_loss.item()) < TOLERANCE and relative < TOLERANCE


if __name__ == "__main__":
    print("| Method | Burnish's loss | TRL's loss | Relative difference of the gradients |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        agreed = [compare(method, Path(sys.argv[1]), folder) for method in ("sft", "reward", "dpo")]
    sys.exit(not all(agreed))
