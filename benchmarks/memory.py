"""Peak memory beside `burnish check`'s estimate: `memory.py layouts DATA`, or `memory.py contexts`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from workloads import MODEL, rows

from burnish.config.loading import load_config
from burnish.observe.terminal import muted
from burnish.training.job import Job

LAYOUTS = {"one process": {}, "data 2, shard full": {"data": 2, "shard": "full"}, "pipeline 2": {"pipeline": 2}}
SMALL = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
VOCABULARY = 150_000


def measure(label: str, folder: Path, keys: dict[str, Any]) -> None:
    """In a process of its own, whose ranks record their peaks in the trace."""
    config = {**keys, "output": str(folder / label), "device": "cpu", "precision": "fp32"}
    (file := folder / "config.json").write_text(json.dumps(config))
    subprocess.run([sys.executable, "-m", "burnish", "train", file], check=True, stdout=subprocess.DEVNULL)
    events = json.loads((folder / label / "trace.json").read_text())
    peak = max(event["args"].get("peak_mib", 0) for event in events) / 2**10
    last = json.loads((folder / label / "metrics.jsonl").read_text().splitlines()[-1])
    with muted():
        estimate = sum(Job(load_config(config)).plan.memory_table().values()) / 2**30
    sizes = f"{peak:.2f} GiB | {estimate:.2f} GiB | {estimate / peak - 1:+.0%}"
    print(f"| {label} | {sizes} | {last['loss']:.5f} | {last['seconds']:.0f} s |", flush=True)


def layouts(folder: Path, data: Path) -> None:
    keys = {"method": "sft", "model": MODEL, "data": rows("sft", data), "steps": 2, "shuffle": False}
    for label, layout in LAYOUTS.items():
        measure(label, folder, {**keys, "parallel": layout})


def contexts(folder: Path) -> None:
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, max_position_embeddings=2**15, tie_word_embeddings=True, **SMALL
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "model")
    keys = {"model": str(folder / "model"), "steps": 1, "reward": "number"}
    keys["data"] = [{"input_ids": np.arange(100, 164).tolist(), "answer": 1}]
    for length in (2**12, 2**13, 2**14, 2**15):
        rollout = {"engine": "dummy", "group_size": 2, "max_new_tokens": length - 64}
        measure(f"{length:,} tokens", folder, {**keys, "rollout": rollout, "micro_tokens": length})


if __name__ == "__main__":
    print("| Run | Peak per rank | Estimate | Error | Last loss | Last step |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        layouts(Path(name), Path(sys.argv[2])) if sys.argv[1] == "layouts" else contexts(Path(name))
