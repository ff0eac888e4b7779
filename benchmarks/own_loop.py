"""`examples/grpo_loop.py` beside the built-in GRPO, on the long-answer workload: `own_loop.py DATA`."""

import json
import runpy
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from side_by_side import run
from workloads import GROUP_SIZE, LEARNING_RATE, MODEL, ON_CPU, WORKLOADS, checksum_reward, rows

import burnish

WORKLOAD = WORKLOADS["long-answer"]
ROLLOUT = {"group_size": GROUP_SIZE, "max_new_tokens": WORKLOAD.max_new_tokens}
KEYS = {"model": MODEL, "optim": {"lr": LEARNING_RATE}, "rollout": ROLLOUT, **ON_CPU}
ROUNDS = 2


def built_in(data: Path) -> list[dict[str, Any]]:
    settings = {"steps": WORKLOAD.steps, "batch_size": WORKLOAD.batch_size, "shuffle": False, "save": False}
    with tempfile.TemporaryDirectory() as output:
        outcome = burnish.train(KEYS, data=rows("long-answer", data), reward=checksum_reward, output=output, **settings)
    return outcome.metrics


def example(data: Path) -> list[dict[str, Any]]:
    def reward(text: str, _: object) -> float:
        return checksum_reward([[{"content": text}]])[0]

    train = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "grpo_loop.py"))["train"]
    questions = [{"question": row["prompt"]} for row in rows("long-answer", data)]
    steps = train(burnish.Engine(**KEYS), questions, reward, WORKLOAD.steps, WORKLOAD.batch_size)
    metrics, start = [], time.perf_counter()
    for line in steps:
        metrics.append(line | {"seconds": time.perf_counter() - start})
        start = time.perf_counter()
    return metrics


def main(data: str) -> None:
    results = {"built_in": [], "example": []}
    for _ in range(ROUNDS):
        for side, runs in results.items():
            runs.append(run("own_loop.py", data, side)["metrics"])
    seconds = {side: sum(line["seconds"] for lines in runs for line in lines[1:]) for side, runs in results.items()}
    for side, runs in results.items():
        losses = ", ".join(f"{line['loss']:.6f}" for line in runs[0])
        print(f"{side}: {seconds[side] / ROUNDS / (WORKLOAD.steps - 1):.2f} s a step after the first; losses {losses}")
    print(f"The example has {seconds['built_in'] / seconds['example']:.3f} of the built-in method's speed.")


if __name__ == "__main__":
    if sys.argv[2:]:
        print(json.dumps({"metrics": {"built_in": built_in, "example": example}[sys.argv[2]](Path(sys.argv[1]))}))
    else:
        main(sys.argv[1])
