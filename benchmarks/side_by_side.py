"""Runs Burnish and TRL on the same workloads, each in its own process, and prints the ratios and each phase's share."""

import argparse
import json
import os
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from statistics import mean
from typing import Any

from workloads import WORKLOADS

Result = dict[str, Any]


def run(script: str, *arguments: object) -> Result | None:
    """None if the process was killed, as it is when memory runs out."""
    command = [sys.executable, str(Path(__file__).with_name(script)), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode > 0:
        sys.exit(f"{script} failed:\n{done.stderr[-3000:]}")
    result = None if done.returncode else json.loads(done.stdout.splitlines()[-1])
    print(script, *arguments, result or "was killed", file=sys.stderr, flush=True)
    return result


def speed(name: str, result: Result) -> float:
    """Where it samples, completion tokens per second without the first step. Otherwise runs per second."""
    if WORKLOADS[name].max_new_tokens:
        return sum(result["completion_tokens"][1:]) / sum(result["seconds"][1:])
    return 1 / sum(result["seconds"])


def best_peer(name: str, data: Path, sizes: list[int]) -> Result:
    """Each further size runs its first step, and runs in full if that is the fastest first step so far."""
    results: list[Result] = []
    for size in sizes:
        if results:
            trial = run("trl_side.py", name, data, size, 1)
            if not trial or trial["seconds"][0] >= min(result["seconds"][0] for result in results):
                continue
        if result := run("trl_side.py", name, data, size, WORKLOADS[name].steps):
            results.append({**result, "micro_batch": size})
    if not results:
        sys.exit(f"TRL finished {name} at no micro-batch size.")
    return max(results, key=lambda result: speed(name, result))


def describe(name: str, result: Result) -> str:
    value = speed(name, result)
    measure = f"{value:.1f} tokens/s" if WORKLOADS[name].max_new_tokens else f"{1 / value:.1f} s"
    return f"{measure}, {result['peak_gib']:.2f} GiB"


def limits() -> Result:
    return run("limits.py") or sys.exit("Measuring the machine's limits was killed.")


def shares(name: str, ours: Result, readings: list[Result]) -> list[str]:
    """A phase's limit is its products or its passes over memory, whichever takes longer at the readings' mean."""
    limit = {kind: mean(reading[kind] for reading in readings) for kind in ("flops", "bytes")}
    machine = f"{limit['flops'] / 1e9:.0f} GFLOP/s, {limit['bytes'] / 1e9:.0f} GB/s"
    return [
        f"| {name} | {machine} | {phase} | {work['seconds']:.1f} | "
        f"{max(work[kind] / limit[kind] for kind in limit) / work['seconds']:.0%} |"
        for phase, work in ours["phases"].items()
    ]


def pooled(runs: list[Result]) -> Result:
    """Each step's and phase's mean over the rounds, and the highest peak."""
    result = {**runs[0], "peak_gib": max(own["peak_gib"] for own in runs)}
    for key in ("seconds", "completion_tokens"):
        result[key] = list(map(mean, zip(*(own[key] for own in runs), strict=True)))
    result["phases"] = {
        phase: work | {"seconds": mean(own["phases"][phase]["seconds"] for own in runs)}
        for phase, work in (runs[0]["phases"] or {}).items()
    }
    return result


def compare(name: str, data: Path, sizes: list[int], rounds: int) -> tuple[Result, Result, list[Result]]:
    """Burnish's result, TRL's, and the limits as read before and after each of Burnish's runs."""
    ours, peers, readings = [], [], []
    for _ in range(rounds):
        readings.append(limits())
        ours.append(run("burnish_side.py", name, data) or sys.exit("Burnish was killed."))
        readings.append(limits())
        peers.append(best_peer(name, data, [peers[0]["micro_batch"]] if peers else sizes))
    return pooled(ours), pooled(peers), readings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with gsm8k/train.jsonl and qa_feedback/dev_feedback.jsonl")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--micro-batches", nargs="+", type=int, help="the sizes to try for TRL")
    parser.add_argument("--rounds", type=int, default=1, help="how often the sides take turns; times are averaged")
    options = parser.parse_args()

    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "transformers", "trl"))
    print(f"{os.cpu_count()} {platform.machine()} cores; {versions}\n")
    print("| Workload | Burnish | TRL | TRL's micro-batch | Speed | Peak memory |\n|---|---|---|---|---|---|")
    phases = ["\n| Workload | Limits | Phase | Seconds | Share of the limit |\n|---|---|---|---|---|"]
    for name in options.workloads:
        sizes = options.micro_batches or list(WORKLOADS[name].peer_micro_batches)
        ours, peer, readings = compare(name, options.data, sizes, options.rounds)
        phases += shares(name, ours, readings)
        ratios = f"{speed(name, ours) / speed(name, peer):.2f}x | {ours['peak_gib'] / peer['peak_gib']:.2f}x"
        print(
            f"| {name} | {describe(name, ours)} | {describe(name, peer)} | {peer['micro_batch']} | {ratios} |",
            flush=True,
        )
    print("\n".join(phases))


if __name__ == "__main__":
    main()
