"""What a run tells of itself: logs, trackers, warnings and the report. Of several ranks, the first tells."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from burnish.config.schema import Config
from burnish.errors import summarize
from burnish.observe.headlines import headlines, headlines_by_set
from burnish.observe.logs import StepLog
from burnish.observe.terminal import logger
from burnish.reporting.advice import Advisor
from burnish.reporting.trackers import tracking
from burnish.training.batches import Evaluation
from burnish.training.run_folder import RunFolder

Record = dict[str, Any]


class RunLogger:
    def __init__(self, folder: RunFolder, config: Config, total_steps: int, *, writes: bool) -> None:
        self._folder, self._config, self._total, self._writes = folder, config, total_steps, writes
        earlier, warnings = (folder.metrics.read(), folder.warnings.read()) if writes else ([], [])
        self._advisor = Advisor(config, earlier, [line["kind"] for line in warnings])
        # Figures of other data get a curve of their own in a tracker.
        labels = [*(folder.evaluations.read() if writes else ()), folder.origin.evaluated]
        fingerprints = [label.get("fingerprint") for label in labels]
        number = list(dict.fromkeys(fingerprints)).index(fingerprints[-1]) + 1
        self._evaluation_curve = f"eval-{number}" if number > 1 else "eval"

    @contextmanager
    def opened(self, step: int) -> Iterator[Self]:
        with tracking(self._config, step + bool(step), on=self._writes) as self._track:
            yield self

    def step(self, metrics: Record, samples: list[Record], statistics: dict[str, Record]) -> None:
        step, settings = metrics["step"], self._config.log
        self._log(self._folder.statistics, step, [{"name": name, **row} for name, row in statistics.items()])
        self._log(self._folder.samples, step, samples if settings.samples else [])
        self._log(self._folder.metrics, step, [metrics])
        self.warn(step, self._advisor.review(metrics, samples))
        figures = {f"statistics/{name}/{key}": value for name, row in statistics.items() for key, value in row.items()}
        self._track(step, (metrics if step % settings.every == 0 or step == self._total else {}) | figures)

    def evaluation(self, step: int, result: Evaluation) -> None:
        self._log(self._folder.eval_samples, step, result.samples if self._config.log.samples else [])
        label = self._folder.origin.evaluated
        self._log(self._folder.evaluations, step, [result.metrics | label])
        self._track(step, {f"{self._evaluation_curve}/{name}": value for name, value in result.metrics.items()})
        best = [self._config.best_metric.name] if self._config.best_metric else []
        logger.info(f"evaluation at step {step} on {label['data']}  {headlines(result.metrics, best)}")
        for name, figures in headlines_by_set(result.metrics, best).items():
            logger.info(f"  {name}  {figures}")

    def warn(self, step: int, warnings: dict[str, str]) -> None:
        self._log(self._folder.warnings, step, [{"kind": kind, "text": text} for kind, text in warnings.items()])
        for text in warnings.values():
            logger.warning(f"{text}")

    def sync(self) -> None:
        for log in self._folder.logs if self._writes else ():
            log.sync()

    def report(self) -> None:
        try:
            if self._writes:
                self._folder.write_report()
        except Exception as error:  # a page is not worth a run
            logger.warning(f"report.html was not written. {summarize(error)}")

    def _log(self, log: StepLog, step: int, records: list[Record]) -> None:
        if records and self._writes:
            log.append({"step": step, **record} for record in records)
