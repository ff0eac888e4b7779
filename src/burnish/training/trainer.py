"""The one training loop. Every rank runs it."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.config import sections
from burnish.engine.step import optim_step
from burnish.errors import BurnishError, InputError, Interrupted, SamplingError
from burnish.observe.terminal import logger, progress
from burnish.observe.trace import Trace
from burnish.parallel.mesh import current_mesh
from burnish.reporting.advice import dropped_rows
from burnish.seeds import seed_everything
from burnish.signals import stop_requests
from burnish.store.checkpoints import Checkpoint
from burnish.store.upgrade import upgrade
from burnish.training.checkpoints import prune, save_checkpoint
from burnish.training.job import Job
from burnish.training.loaded import LoadedJob
from burnish.training.optimizers import Optimizers
from burnish.training.run_folder import RunFolder
from burnish.training.run_logger import RunLogger

MOST_SKIPS_IN_A_ROW = 5


@dataclass(frozen=True)
class Outcome:
    output: Path
    model: Path
    metrics: list[dict[str, Any]]  # one per step
    evaluations: list[dict[str, Any]]  # on the data that the run evaluates on now


def train(job: Job, folder: RunFolder) -> Outcome:
    config, total, once = job.config, job.total_steps, current_mesh().patient.once
    last, is_finished = (None, False) if config.afresh else once(lambda: _starting_point(job, folder))
    if is_finished:
        logger.info(f"This run finished at step {total}. Raise steps to train on.")
        if edited := once(folder.edited_functions):
            logger.warning(
                f"the function of {', '.join(edited)} has changed since, and these are the old one's results. "
                "Set afresh=true to train with the new one."
            )
        once(lambda: folder.tidy(config, total))  # a kill may have cut its tidying short
        once(lambda: prune(folder.checkpoints, total, config.checkpoint.keep))
    else:
        last = Trainer(job, folder, last).fit()
    if last and last.step == total:
        once(lambda: folder.write_result(last, config.save_precision))
    elif last:
        logger.info(f"save is false, so {folder.path} has no weights from after step {last.step}.")
    return once(lambda: Outcome(folder.path, folder.model, folder.metrics.read(), folder.current_evaluations(config)))


def _starting_point(job: Job, folder: RunFolder) -> tuple[Checkpoint | None, bool]:
    """The checkpoint to go on from, and whether the run ends there."""
    last = folder.last_checkpoint(job.config, job.total_steps)
    checkpoint = last or folder.resume_point(job.total_steps)
    if checkpoint and not job.datasets.were_trained_on(checkpoint):
        raise InputError(
            f"data: the rows or their template differ from those that {folder.path} was trained on. Restore them to "
            f"resume, start a new run from it with model={folder.path} and another output, or set afresh=true."
        )
    return checkpoint, bool(last)


class Trainer:
    def __init__(self, job: Job, folder: RunFolder, checkpoint: Checkpoint | None) -> None:
        self.job, self.folder, self.config, self.total = job, folder, job.config, job.total_steps
        self.checkpoint, self.step, self.skips = checkpoint, checkpoint.step if checkpoint else 0, 0
        self.between_steps, self.ranks, self.leads = True, current_mesh().world, current_mesh().leads
        self.trace = Trace(f"trainer {self.ranks.rank}")
        seed_everything(self.config.seed, 0)
        with self.trace.span("load"):
            self.loaded = LoadedJob(job, self.trace, checkpoint.path if checkpoint else None)
        self.optimizers = Optimizers(self.loaded.run.optimizers, job.steps_per_epoch)
        if checkpoint:
            state = upgrade(checkpoint, self.config.rollout.temperature, rows_differ=job.datasets.stored.rows_differ)
            self.optimizers.restore(state, checkpoint.path)
            self.loaded.restore(state["method"])
            self.skips = state["skips"]
            logger.info(f"Resuming from step {self.step}.")
            if (planned := checkpoint.manifest["steps"]) != self.total:
                logger.info(
                    f"The run goes to step {self.total}, not {planned}: the schedule is stretched to fit from here on."
                )
        else:
            self.optimizers.borrow_states()
        edited = self.ranks.once(folder.edited_functions) if checkpoint else []
        current_mesh().patient.once(lambda: folder.begin(self.config, self.step if checkpoint else -1))
        self.run_logger = RunLogger(folder, self.config, self.total, writes=self.leads)
        if edited:
            text = f"The function of {', '.join(edited)} has changed. Steps up to {self.step} used the old one."
            self.run_logger.warn(self.step, {"edited_function": text})

    def fit(self) -> Checkpoint | None:
        config, data = self.config, self.job.data
        with stop_requests() as stop, self.run_logger.opened(self.step):
            if self.step == 0:
                self.run_logger.warn(0, dropped_rows(sum(part.kept for part in data.parts), data.dropped))
            if self.ranks.once(self.owes_evaluation):
                self.ranks.once(lambda: self.folder.eval_samples.rewind(self.step - 1))
                self.evaluate()
            with progress(self.step, self.total, bar=config.log.bar, every=config.log.every) as show:
                while self.step < self.total and not self.agree(stop.is_set()):
                    try:
                        show(self.train_step())
                        if self.due(config.checkpoint):
                            self.save()
                        if self.due(config.eval) and (self.step == self.total or not self.agree(stop.is_set())):
                            self.evaluate()
                    except (InputError, SamplingError):  # such as a failing scorer: the steps so far are sound
                        self.save()
                        raise
            self.save()
            self.agree(True)
            self.run_logger.report()  # with the last evaluation
        self.ranks.wait()
        if self.step < self.total:
            if self.step > self.saved_step:
                raise Interrupted(f"Stopped after step {self.step}. {self.unsaved()}")
            saved = "and saved" if self.checkpoint else "with nothing to save"
            raise Interrupted(f"Stopped after step {self.step} {saved}. The same command resumes.")
        return self.checkpoint

    @property
    def saved_step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    def owes_evaluation(self) -> bool:
        """The first on this data, or one that a stop came before."""
        steps = [line["step"] for line in self.folder.current_evaluations(self.config)]
        return self.config.evaluates and self.step not in steps and (not steps or self.due(self.config.eval))

    def unsaved(self) -> str:
        return f"save is false, so the same command starts again from step {self.saved_step}."

    def agree(self, stopping: bool) -> bool:
        """Whether any rank is stopping. The same exchange brings their traces together."""
        trace = self.trace
        replies = self.ranks.gather((stopping, trace.take()))
        if self.leads:
            trace.add([event for _, events in replies for event in events])
            trace.flush(self.folder.path / "trace.json")
        return any(wish for wish, _ in replies)

    def due(self, settings: sections.Eval | sections.Checkpoint) -> bool:
        periods = (settings.every, settings.every_epochs * self.job.steps_per_epoch)
        overall = self.config.start_step + self.step
        return self.step in (0, self.total) or any(period and overall % period == 0 for period in periods)

    def train_step(self) -> dict[str, Any]:
        start, step, config = time.perf_counter(), self.step + 1, self.config
        seed_everything(config.seed, step)
        batch, described, samples = self.loaded.batches.next(step)
        self.between_steps = False  # the batches have moved on, and the weights have not
        measured = self.loaded.algorithm.backward(batch, step)
        lrs = self.optimizers.learning_rates(config.start_step + self.step, config.start_step + self.total)
        every = config.log.statistics_every
        with self.trace.span("update"):
            update = optim_step(lrs, measured["loss"], statistics=bool(every) and step % every == 0)
            for hook in self.loaded.run.after_update if update.applied else ():
                hook()

        self.between_steps = True
        self.step, self.skips = step, 0 if update.applied else self.skips + (not update.rescaled)
        metrics = {"step": step, "loss": measured["loss"], **update.metrics, **described, **measured}
        metrics["skipped"] = int(not update.applied)
        metrics["seconds"] = time.perf_counter() - start
        self.run_logger.step(metrics, samples, update.statistics)
        if update.rescaled:
            logger.info(f"Skipped step {step}, whose gradient overflowed, and lowered the loss scale.")
        elif not update.applied:
            logger.warning(f"skipped step {step}, whose loss or gradient is not finite.")
        if self.skips >= MOST_SKIPS_IN_A_ROW:
            self.save()
            advice = (
                "The weights from before them are saved. "
                "Resume with precision=fp32, or start a new run from the checkpoint with a lower optim.lr."
                if config.save
                else f"{self.unsaved()} Try precision=fp32, or a new run with a lower optim.lr."
            )
            raise BurnishError(f"{self.skips} steps in a row were not finite. {advice}")
        return metrics

    def evaluate(self) -> None:
        if not self.config.evaluates:
            return
        seed_everything(self.config.seed, -1)
        with self.trace.span("evaluate"):
            result = self.loaded.batches.evaluate(self.step)
        self.run_logger.evaluation(self.step, result)

    def save(self) -> None:
        if not (self.config.save and self.between_steps and self.step > self.saved_step):
            return

        origin = self.folder.origin

        def write(draft: Path) -> dict[str, Any]:
            self.loaded.save(draft)
            self.ranks.wait()
            self.ranks.once(lambda: origin.inputs.name_bases(draft))
            return {**self.optimizers.state(draft), "method": self.loaded.state(), "skips": self.skips}

        with self.trace.span("save"):
            self.run_logger.sync()  # a checkpoint must never be ahead of the logs
            facts = {"steps": self.total, "data": self.job.datasets.fingerprint, "columns": self.config.columns}
            self.checkpoint = save_checkpoint(self.folder.checkpoints, self.step, facts, write, private=origin.private)
            self.ranks.once(lambda: prune(self.folder.checkpoints, self.step, self.config.checkpoint.keep))
            self.run_logger.report()
