"""What running ahead gains, with one core for each side: `overlap.py DATA OUTPUT`."""

import sys
from pathlib import Path

from workloads import LEARNING_RATE, MODEL, checksum_reward, rows

import burnish
from burnish.reporting.timeline import Timeline

STEPS, NEW_TOKENS = 8, 64
ONE_EACH = {"rollout.workers": 1, "cluster.cpus": 1}
RUNS = {"in-process": {}, "staleness-0": ONE_EACH, "staleness-1": ONE_EACH | {"rollout.max_staleness": 1}}


def main(data: Path, output: Path) -> None:
    rollout = {"group_size": 2, "max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    config = {"model": MODEL, "data": rows("long-answer", data), "reward": checksum_reward, "rollout": rollout}
    config |= {"steps": STEPS, "batch_size": 1, "optim.lr": LEARNING_RATE, "device": "cpu", "precision": "fp32"}
    print("| Run | Seconds per step |\n|---|---|")
    for name, keys in RUNS.items():
        outcome = burnish.train(config, **keys, output=output / name)
        steady = [line["seconds"] for line in outcome.metrics[1:-1]]  # the first and the last have nothing to overlap
        print(f"| {name} | {sum(steady) / len(steady):.2f} |", flush=True)
        Timeline.read(outcome.output / "trace.json").draw(output / f"{name}.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
