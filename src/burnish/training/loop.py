"""The one training loop."""

import math
import random
import time
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from burnish.errors import BurnishError, Interrupted
from burnish.observe.terminal import format_metrics, note, progress
from burnish.training.checkpoints import Checkpoint, copy_model, prune, save_checkpoint
from burnish.training.method import Method
from burnish.training.optimizer import Optimizer
from burnish.training.passes import run_pass
from burnish.training.run_folder import RunFolder
from burnish.training.schedules import learning_rate
from burnish.training.signals import stop_requests

MOST_SKIPS_IN_A_ROW = 5


@dataclass(frozen=True)
class Outcome:
    output: Path
    model: Path
    metrics: list[dict[str, Any]]  # one per step
    evaluations: list[dict[str, Any]]


def train(method: Method, folder: RunFolder) -> Outcome:
    total = method.total_steps
    checkpoint = folder.resume_point(method.fingerprint, total)
    if checkpoint and checkpoint.step == total:
        note(f"This run finished at step {total}. Raise steps to train on.")
        folder.begin(method.config, total)  # a kill may have cut its tidying short
        prune(folder.checkpoints, total, method.config.checkpoint.keep)
    else:
        checkpoint = Loop(method, folder, checkpoint).run()
    copy_model(checkpoint.path / "model", folder.model)
    return Outcome(folder.path, folder.model, folder.metrics.read(), folder.evaluations.read())


class Loop:
    def __init__(self, method: Method, folder: RunFolder, checkpoint: Checkpoint | None) -> None:
        self.method, self.folder, self.config, self.total = method, folder, method.config, method.total_steps
        self.checkpoint, self.step, self.skips = checkpoint, checkpoint.step if checkpoint else 0, 0
        seed_everything(self.config.seed, 0)
        method.load(checkpoint.path if checkpoint else None)
        self.optimizer = Optimizer(method.model, self.config.optim)
        if checkpoint:
            state = checkpoint.state()
            self.optimizer.restore(state["optimizer"])
            method.restore(state["method"])
            self.skips = state["skips"]
            note(f"Resuming from step {self.step}.")
            if (planned := checkpoint.manifest["steps"]) != self.total:
                note(
                    f"The run goes to step {self.total}, not {planned}: the schedule is stretched to fit from here on."
                )
        folder.begin(self.config, self.step if checkpoint else -1)

    def run(self) -> Checkpoint:
        config = self.config
        with stop_requests() as stop:
            if self.step == 0:
                self.evaluate()
            with progress(self.step, self.total) as show:
                while self.step < self.total and not stop.is_set():
                    show(self.train_step())
                    try:
                        if self.due(config.eval.every):
                            self.evaluate()
                    except BurnishError:
                        self.save()
                        raise
                    if self.due(config.checkpoint.every):
                        self.save()
                    self.method.trace.flush(self.folder.path / "trace.json")
            self.save()
        if self.step < self.total:
            saved = "and saved" if self.step else "with nothing to save"
            raise Interrupted(f"Stopped after step {self.step} {saved}. The same command resumes.")
        assert self.checkpoint
        return self.checkpoint

    def due(self, every: int) -> bool:
        return self.step == self.total or (every > 0 and self.step % every == 0)

    def train_step(self) -> dict[str, Any]:
        start, step, trace = time.perf_counter(), self.step + 1, self.method.trace
        seed_everything(self.config.seed, step)
        try:
            work = self.method.work(step)
        except BurnishError:  # such as a scorer that keeps failing: the steps so far are sound
            self.save()
            raise
        with trace.span("train"):
            tallies = [run_pass(part, self.config.micro_tokens or 1) for part in work.passes]
        measured = [tally.metrics() for tally in tallies]
        loss, rate = sum(part["loss"] for part in measured), learning_rate(self.config.optim, self.step, self.total)
        with trace.span("update"):
            norm = self.optimizer.gradient_norm()
            finite = math.isfinite(loss) and math.isfinite(norm)
            if finite:
                self.optimizer.update(rate, norm)
            self.optimizer.clear()

        self.step, self.skips = step, 0 if finite else self.skips + 1
        metrics = {"step": step, "loss": loss, "grad_norm": norm, "lr": rate, **work.metrics}
        metrics |= {name: value for part in measured for name, value in part.items() if name != "loss"}
        metrics |= {"computed_tokens": tallies[0].computed_tokens, "skipped": int(not finite)}
        metrics["seconds"] = time.perf_counter() - start
        if self.config.log.samples and work.samples:
            self.folder.samples.append({"step": step, **sample} for sample in work.samples)
        self.folder.metrics.append([metrics])
        if not finite:
            note(f"Warning: skipped step {step}, whose loss or gradient is not finite.")
        if self.skips >= MOST_SKIPS_IN_A_ROW:
            raise BurnishError(f"{self.skips} steps in a row were not finite. Lower optim.lr, or try precision=fp32.")
        return metrics

    def evaluate(self) -> None:
        if not self.config.eval_data:
            return
        with self.method.trace.span("evaluate"):
            result = self.method.evaluate()
        if self.config.log.samples and result.samples:
            self.folder.eval_samples.append({"step": self.step, **sample} for sample in result.samples)
        self.folder.evaluations.append([{"step": self.step, **result.metrics}])
        headline = {name: result.metrics.get(name) for name in ("reward", "loss", "accuracy")}
        note(f"evaluation at step {self.step}  {format_metrics(headline)}")

    def save(self) -> None:
        if self.step == (self.checkpoint.step if self.checkpoint else 0):
            return
        with self.method.trace.span("save"):
            for log in self.folder.logs:  # a checkpoint must never be ahead of the logs
                log.sync()
            state = {"optimizer": self.optimizer.state(), "method": self.method.state(), "skips": self.skips}
            facts = {"steps": self.total, "data": self.method.fingerprint}
            self.checkpoint = save_checkpoint(self.folder.checkpoints, self.step, state, facts, self.method.save)
            prune(self.folder.checkpoints, self.step, self.config.checkpoint.keep)


def seed_everything(seed: int, step: int) -> None:
    """Anew for each step, so that a resumed run, users' functions included, draws what an unbroken one would."""
    value = zlib.crc32(f"{seed}/{step}".encode())
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)
