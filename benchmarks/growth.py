"""Time and memory at ten times each size, the bookkeeping's share of a step, and how soon the command answers."""

import cProfile
import json
import pstats
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import transformers
from side_by_side import run
from workloads import MODEL, ON_CPU

import burnish
from burnish.cli.demo import DEMO
from burnish.training import trainer  # noqa: F401, so that importing is not timed

# The model is small, so that the framework's own costs show. Each size starts where it is most of the time.
SHAPE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALLEST = {"rows": 8, "steps": 4, "group": 4, "prompt": 16, "answer": 8}
STARTS = {"rows": 20_000, "steps": 100, "group": 64, "prompt": 400, "answer": 100}
BOOKKEEPING = {
    "Trees": [("tree.py", "build"), ("tree.py", "pack"), ("tree.py", "tree_size")],
    "Data": [("schedule.py", "_prompts"), ("episodes.py", "sequence")],
    "Logs": [("run_logger.py", "step"), ("trainer.py", "agree"), ("terminal.py", "emit")],
}


def checksum(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(ids) % 97 for ids in completion_ids]


def train_at(folder: Path, sizes: dict[str, int]) -> dict[str, float]:
    ids = np.random.default_rng(0).integers(100, 5000, (sizes["rows"], sizes["prompt"]))
    data = folder / "rows.jsonl"
    data.write_text("".join(json.dumps({"input_ids": row.tolist()}) + "\n" for row in ids))
    rollout = {"group_size": sizes["group"], "min_new_tokens": sizes["answer"], "max_new_tokens": sizes["answer"]}
    keys = {"model": str(folder / "model"), "data": str(data), "steps": sizes["steps"], "batch_size": 2, **ON_CPU}
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with tempfile.TemporaryDirectory() as output:
        start = time.perf_counter()
        burnish.train(keys, output=output, rollout=rollout, reward=checksum)
        seconds = time.perf_counter() - start
        events = json.loads(Path(output, "trace.json").read_text())
    seconds -= sum(event["dur"] / 1e6 for event in events if event["name"] == "load")
    return {"seconds": seconds, "mib": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**10}


def growth(folder: Path) -> None:
    config = transformers.LlamaConfig(vocab_size=49152, max_position_embeddings=8192, tie_word_embeddings=True, **SHAPE)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "model")
    print("| Size | From | Seconds | At ten times | Memory added | At ten times |\n|---|---|---|---|---|---|")
    for name, start in STARTS.items():
        one, ten = (run("growth.py", folder, json.dumps(SMALLEST | {name: size})) for size in (start, 10 * start))
        assert one and ten
        times = f"{one['seconds']:.1f} | {ten['seconds'] / one['seconds']:.1f}x"
        print(f"| {name} | {start:,} | {times} | {one['mib']:.0f} MiB | {ten['mib'] / one['mib']:.1f}x |", flush=True)


def bookkeeping(folder: Path) -> None:
    """On the demo, whose steps are the shortest. The profiler slows Python most, so these shares are upper bounds."""
    with cProfile.Profile() as profile:
        outcome = burnish.train(DEMO | ON_CPU, steps=3, save=False, output=str(folder / "demo"), eval={"limit": 1})
    entries: dict[Any, Any] = pstats.Stats(profile).stats
    seconds = {(Path(file).name, name): entry[3] for (file, _, name), entry in entries.items() if "burnish" in file}
    steps = sum(line["seconds"] for line in outcome.metrics)
    for part, functions in BOOKKEEPING.items():
        print(f"{part}: {sum(seconds[function] for function in functions) / steps:.2%} of a step")


def answering() -> None:
    for arguments, code in ((["--help"], 0), (["train", "model=m", "data=d", "optim.rate=1"], 2)):
        times = []
        for _ in range(7):
            start = time.perf_counter()
            assert subprocess.run([sys.executable, "-m", "burnish", *arguments], capture_output=True).returncode == code
            times.append(time.perf_counter() - start)
        print(f"burnish {' '.join(arguments)}: {median(times):.2f} s")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(train_at(Path(sys.argv[1]), json.loads(sys.argv[2]))))
    else:
        answering()
        with tempfile.TemporaryDirectory() as name:
            growth(Path(name))
            bookkeeping(Path(name))
