"""Runs one workload with Burnish at its default settings: `burnish_side.py WORKLOAD DATA`."""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from workloads import GROUP_SIZE, LEARNING_RATE, MODEL, WORKLOADS, checksum_reward, report, rows

import burnish


def main(name: str, data: Path, output: str) -> None:
    workload = WORKLOADS[name]
    keys: dict[str, Any] = {}
    if workload.method == "grpo":
        keys = {
            "reward": checksum_reward,
            "rollout": {"group_size": GROUP_SIZE, "max_new_tokens": workload.max_new_tokens, "temperature": 1.0},
        }
    outcome = burnish.train(
        method=workload.method,
        model=MODEL,
        data=rows(name, data),
        output=output,
        steps=workload.steps,
        batch_size=workload.batch_size,
        shuffle=False,
        device="cpu",
        precision="fp32",
        optim={"lr": LEARNING_RATE, "schedule": "constant", "warmup": 0},
        **keys,
    )
    phases: Counter[str] = Counter()
    for event in json.loads((outcome.output / "trace.json").read_text()):
        phases[event["name"]] += event["dur"] / 1e6
    print("seconds by phase:", {phase: round(seconds, 1) for phase, seconds in phases.items()}, file=sys.stderr)
    report([m["seconds"] for m in outcome.metrics], [m.get("completion_tokens", 0) for m in outcome.metrics])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(sys.argv[2]), folder)
