"""Distillation and KTO on real data, with held-out figures and 95% intervals: `distill_and_kto.py DATA [TRIAL]`."""

import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from workloads import MODEL, ON_CPU, TEACHER

import burnish
from burnish.algorithms import distill as method
from burnish.config.loading import load_config
from burnish.data.groups import Group, prompt_key
from burnish.training.job import Job

RESAMPLES = 10_000


def described(statistic: Any, *samples: np.ndarray) -> str:
    """With a percentile interval, from resampling the rows of each sample."""
    random = np.random.default_rng(0)
    values = [statistic(*(random.choice(rows, len(rows)) for rows in samples)) for _ in range(RESAMPLES)]
    low, high = np.percentile(values, [2.5, 97.5])
    return f"{statistic(*samples):.3f} ({low:.3f} to {high:.3f})"


def distill(data: Path, output: str) -> None:
    """The trained student is measured on its new samples, and on those that it drew before, which is less noisy."""
    objective, evaluate = method.distill, method.Distill.evaluate
    by_prompt, first_samples = dict[bytes, list[float]](), list[Any]()

    def evaluate_twice(algorithm: method.Distill, batches: list[Any]) -> Any:
        metrics = evaluate(algorithm, batches)
        if first_samples:
            evaluate(algorithm, first_samples)
        else:
            first_samples.extend(batches)
        return metrics

    def recording(results: list[Any]) -> Any:
        for result in () if torch.is_grad_enabled() else results:
            totals = [float(result.divergence.sum()), len(result.divergence)]
            by_prompt.setdefault(prompt_key([result.sequence]), []).extend(totals)
        return objective(results)

    keys = {"method": "distill", "model": MODEL, "teacher": TEACHER, "distill.on_policy": True, "save": False}
    keys |= {"data": data / "self_instruct" / "instruction_input_output.jsonl", "eval": {"split": 0.25, "limit": 40}}
    keys |= {"rollout": {"max_prompt_tokens": 64, "max_new_tokens": 40}, "steps": 12, "optim.lr": 3e-5}
    with patch.object(method, "distill", recording), patch.object(method.Distill, "evaluate", evaluate_twice):
        outcome = burnish.train(keys | ON_CPU, output=output)
    rows = np.array(list(by_prompt.values()))  # the divergence and the tokens, for each of the three measurements

    def mean(rows: np.ndarray, column: int) -> float:
        return rows[:, column].sum() / rows[:, column + 1].sum()

    print(f"distill: {len(outcome.metrics)} steps, {len(rows)} held-out prompts, reverse KL in nats per token")
    print(f"  before: {described(partial(mean, column=0), rows)}")
    for name, column in (("its new samples", 2), ("the same samples", 4)):
        change = described(lambda rows, column=column: mean(rows, column) - mean(rows, 0), rows)
        print(f"  after, on {name}: {described(partial(mean, column=column), rows)}, a change of {change}")


def kto(data: Path, output: str) -> None:
    """Before training every reward is 0, so the margin is 0 and the share that is ranked right is a half."""
    keys = {"method": "kto", "model": MODEL, "data": data / "llama_factory" / "kto_en_demo.jsonl", **ON_CPU}
    keys |= {"max_length": 192, "overlong": "cut", "optim.lr": 1e-5, "output": output}
    with Job(load_config(keys | {"eval.split": 0.4})) as job:
        trained, held_out, beta = list(job.data), list(job.held_out or ()), job.config.kto.beta
    # The run itself is given no rows to evaluate, since the figures below need each row's own reward.
    rows = [{"input_ids": s.ids.tolist(), "loss_mask": s.trained.tolist(), "label": s.score} for [s] in trained]
    outcome = burnish.train(keys, data=rows)
    engines = [burnish.Engine(model=model, **ON_CPU) for model in (MODEL, outcome.model)]

    def report(name: str, groups: list[Group]) -> None:
        before, after = (np.array([float(r.logprobs.sum()) for r in engine.forward(groups)]) for engine in engines)
        rewards, is_desirable = beta * (after - before), np.array([sequence.score > 0 for [sequence] in groups])
        sides = rewards[is_desirable], rewards[~is_desirable]
        margin = described(lambda good, bad: good.mean() - bad.mean(), *sides)
        ranked = described(lambda good, bad: (good[:, None] > bad).mean(), *sides)
        print(f"  {name}, {len(sides[0])} desirable and {len(sides[1])} not: margin {margin}, ranked right {ranked}")

    print(f"kto: {len(outcome.metrics)} steps on {len(trained)} rows, from margin 0 and 0.5 ranked right")
    report("held out", held_out)
    report("trained on", trained[::3])


if __name__ == "__main__":
    for trial in sys.argv[2:] or ["distill", "kto"]:
        with tempfile.TemporaryDirectory() as folder:
            {"distill": distill, "kto": kto}[trial](Path(sys.argv[1]), folder)
