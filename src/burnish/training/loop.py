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

from burnish.config import sections
from burnish.errors import BurnishError, InputError, Interrupted
from burnish.observe.terminal import format_metrics, note, progress
from burnish.observe.trackers import tracking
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
    if checkpoint and checkpoint.step == total and (not method.config.evaluates or folder.has_evaluated(total)):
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
        self.between_steps = True
        seed_everything(self.config.seed, 0)
        method.load(checkpoint.path if checkpoint else None)
        self.learners = [(own, Optimizer(own.model, own.settings, own.weights)) for own in method.learners()]
        if checkpoint:
            state = checkpoint.state()
            for learner, optimizer in self.learners:
                optimizer.restore(state[f"{learner.prefix}optimizer"])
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
        with stop_requests() as stop, tracking(config, self.step + bool(self.step)) as self.track:
            if self.due(config.eval) and not self.folder.has_evaluated(self.step):
                self.folder.eval_samples.rewind(self.step - 1)
                self.evaluate()  # the first, or one that a stop came before
            with progress(self.step, self.total) as show:
                while self.step < self.total and not stop.is_set():
                    try:
                        show(self.train_step())
                        if self.due(config.checkpoint):
                            self.save()
                        if self.due(config.eval) and (self.step == self.total or not stop.is_set()):
                            self.evaluate()
                    except InputError:  # such as a scorer that keeps failing: the steps so far are sound
                        self.save()
                        raise
                    self.method.trace.flush(self.folder.path / "trace.json")
            self.save()
        if self.step < self.total:
            saved = "and saved" if self.step else "with nothing to save"
            raise Interrupted(f"Stopped after step {self.step} {saved}. The same command resumes.")
        assert self.checkpoint
        return self.checkpoint

    def due(self, settings: sections.Eval | sections.Checkpoint) -> bool:
        periods = (settings.every, settings.every_epochs * self.method.steps_per_epoch)
        return self.step in (0, self.total) or any(period and self.step % period == 0 for period in periods)

    def train_step(self) -> dict[str, Any]:
        start, step, trace = time.perf_counter(), self.step + 1, self.method.trace
        seed_everything(self.config.seed, step)
        work = self.method.work(step)
        self.between_steps = False  # the method has moved on, and the weights have not
        with trace.span("train"):
            tallies = [run_pass(part, self.config.micro_tokens or 1) for part in work.passes]
        measured = [tally.metrics() for tally in tallies]
        loss = sum(part["loss"] for part in measured)
        with trace.span("update"):
            finite, updates = self.update(step, loss)
            if finite:
                work.after_update()

        self.between_steps = True
        self.step, self.skips = step, 0 if finite else self.skips + 1
        metrics = {"step": step, "loss": loss, **updates, **work.metrics}
        metrics |= {name: value for part in measured for name, value in part.items() if name != "loss"}
        metrics |= {"computed_tokens": tallies[0].computed_tokens, "skipped": int(not finite)}
        metrics["seconds"] = time.perf_counter() - start
        if self.config.log.samples and work.samples:
            self.folder.samples.append({"step": step, **sample} for sample in work.samples)
        self.folder.metrics.append([metrics])
        self.track(step, metrics)
        if not finite:
            note(f"Warning: skipped step {step}, whose loss or gradient is not finite.")
        if self.skips >= MOST_SKIPS_IN_A_ROW:
            self.save()
            raise BurnishError(
                f"{self.skips} steps in a row were not finite. The weights from before them are saved. "
                "Resume with precision=fp32, or start a new run from the checkpoint with a lower optim.lr."
            )
        return metrics

    def update(self, step: int, loss: float) -> tuple[bool, dict[str, float]]:
        """Updates every learner, or none if anything is not finite. Returns which, and their metrics."""
        norms, metrics = [optimizer.gradient_norm() for _, optimizer in self.learners], dict[str, float]()
        finite = all(map(math.isfinite, [loss, *norms]))
        if (every := self.config.log.statistics_every) and step % every == 0:
            self.log_statistics(step)
        for (learner, optimizer), norm in zip(self.learners, norms, strict=True):
            done = self.step - learner.delay
            rate = learning_rate(learner.settings, done, self.total - learner.delay) if done >= 0 else 0.0
            if finite and done >= 0:
                optimizer.update(rate, norm)
            optimizer.clear()
            metrics |= {f"{learner.prefix}grad_norm": norm, f"{learner.prefix}lr": rate}
        return finite, metrics

    def log_statistics(self, step: int) -> None:
        rows = {own.prefix + name: row for own, o in self.learners for name, row in o.statistics().items()}
        self.folder.statistics.append({"step": step, "name": name, **row} for name, row in rows.items())
        self.track(
            step, {f"statistics/{name}/{key}": value for name, row in rows.items() for key, value in row.items()}
        )

    def evaluate(self) -> None:
        if not self.config.evaluates:
            return
        seed_everything(self.config.seed, -1)
        with self.method.trace.span("evaluate"):
            result = self.method.evaluate()
        if self.config.log.samples and result.samples:
            self.folder.eval_samples.append({"step": self.step, **sample} for sample in result.samples)
        self.folder.evaluations.append([{"step": self.step, **result.metrics}])
        self.track(self.step, {f"eval/{name}": value for name, value in result.metrics.items()})
        headline = {name: result.metrics.get(name) for name in ("reward", "loss", "accuracy")}
        note(f"evaluation at step {self.step}  {format_metrics(headline)}")

    def save(self) -> None:
        if not self.between_steps or self.step == (self.checkpoint.step if self.checkpoint else 0):
            return
        with self.method.trace.span("save"):
            for log in self.folder.logs:  # a checkpoint must never be ahead of the logs
                log.sync()
            state: dict[str, Any] = {f"{own.prefix}optimizer": optimizer.state() for own, optimizer in self.learners}
            state |= {"method": self.method.state(), "skips": self.skips}
            facts = {"steps": self.total, "data": self.method.fingerprint}
            self.checkpoint = save_checkpoint(self.folder.checkpoints, self.step, state, facts, self.method.save)
            prune(self.folder.checkpoints, self.step, self.config.checkpoint.keep)


def seed_everything(seed: int, step: int) -> None:
    """Anew for each step, so that a resumed run, users' functions included, draws what an unbroken one would."""
    value = zlib.crc32(f"{seed}/{step}".encode())
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)
