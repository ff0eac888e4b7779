"""Time to reach 60% on the demo task beside TRL, with the same prompts and settings. Each run has its own process."""

import argparse
import json
import os
import random
import tempfile
import time
from pathlib import Path
from statistics import mean
from typing import Any

from side_by_side import run
from workloads import GROUP_SIZE, MODEL, ON_CPU

from burnish.data.tasks import generate
from burnish.rewards.rules import NumberRule

TARGET, WINDOW = 0.6, 4  # the share of right answers among the last so many steps' samples
PROMPTS, NEW_TOKENS, RATE, MOST_STEPS = 4, 24, 2e-5, 48


def reached(curve: list[float]) -> bool:
    return len(curve) >= WINDOW and mean(curve[-WINDOW:]) >= TARGET


def learn(side: str, seed: int, micro_batch: int, output: str) -> None:
    problems = random.Random(seed).sample(generate("word_problems", "train"), PROMPTS * MOST_STEPS)
    system = {"role": "system", "content": "Answer briefly."}
    rows = [{**row, "prompt": [system, {"role": "user", "content": row["prompt"]}]} for row in problems]
    curve: list[float] = []
    clock: list[float] = []

    def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
        """Also the stopwatch of both sides: from one call to the next is a whole step."""
        rule = NumberRule(None)
        scores = [
            float(rule.judge(c[0]["content"], str(gold)) or 0) for c, gold in zip(completions, answer, strict=True)
        ]
        curve.append(mean(scores))
        clock.append(time.perf_counter())
        if reached(curve) or len(curve) == MOST_STEPS:
            print(json.dumps({"curve": curve, "seconds": clock[-1] - clock[0]}), flush=True)
            os._exit(0)  # a trainer would take an exception for a failed reward
        return scores

    if side == "Burnish":
        import burnish

        sampling = {"group_size": GROUP_SIZE, "max_new_tokens": NEW_TOKENS}
        keys = {"steps": MOST_STEPS, "batch_size": PROMPTS, "optim.lr": RATE, "rollout": sampling, "seed": seed}
        burnish.train(keys, model=MODEL, data=rows, reward=reward, output=output, shuffle=False, **ON_CPU)
    else:
        import trl
        from datasets import Dataset
        from trl_side import common_settings

        settings = common_settings(output, MOST_STEPS, PROMPTS * GROUP_SIZE, micro_batch) | {"learning_rate": RATE}
        settings |= {"num_generations": GROUP_SIZE, "max_completion_length": NEW_TOKENS, "shuffle_dataset": False}
        config = trl.GRPOConfig(**settings, adam_beta2=0.95, beta=0.0, loss_type="dapo", seed=seed)
        trl.GRPOTrainer(MODEL, reward_funcs=reward, args=config, train_dataset=Dataset.from_list(rows)).train()


def compare(seeds: list[int], micro_batch: int) -> None:
    print(f"| Seed | Side | Steps | Seconds | Right answers, by {WINDOW} steps |\n|---|---|---|---|---|")
    for seed in seeds:
        for side in ("Burnish", "TRL"):
            with tempfile.TemporaryDirectory() as folder:
                flags = ("--side", side, "--seeds", seed, "--micro-batch", micro_batch, "--output", folder)
                result = run(Path(__file__).name, *flags)
            assert result, f"{side} was killed."
            curve = result["curve"]
            means = " ".join(f"{mean(curve[at : at + WINDOW]):.2f}" for at in range(0, len(curve), WINDOW))
            steps = len(curve) if reached(curve) else f"over {len(curve)}"
            print(f"| {seed} | {side} | {steps} | {result['seconds']:.0f} | {means} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--micro-batch", type=int, default=8, help="TRL's")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--output", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        learn(options.side, options.seeds[0], options.micro_batch, options.output)
    else:
        compare(options.seeds, options.micro_batch)
