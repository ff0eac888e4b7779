"""Where the offline methods' batches come from: a dataset. `RolloutBatches` has the same four methods."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from burnish.algorithms.interface import Algorithm, Batch
from burnish.data.dataset import Dataset
from burnish.data.groups import Group
from burnish.engine.passes import Metrics
from burnish.training.job import Job

_EVALUATION_BATCH = 256  # groups in memory at once

Samples = list[dict[str, Any]]  # lines of samples.jsonl


@dataclass
class Evaluation:
    metrics: Metrics
    samples: Samples = field(default_factory=list)
    by_prompt: dict[str, float] = field(default_factory=dict)  # mean rewards, by the prompt's place in its file


@dataclass(frozen=True)
class DatasetBatches:
    job: Job
    algorithm: Algorithm

    def next(self, step: int) -> tuple[Batch, Metrics, Samples]:
        batch = _batch(self.job.data, self.job.order.batch(self.job.config.start_step + step - 1))
        return batch, {"tokens": sum(len(sequence.ids) for group in batch.groups for sequence in group)}, []

    def evaluate(self, steps_done: int) -> Evaluation:
        data, sets = self.job.held_out, self.job.datasets.evaluated_sets()
        assert data
        parts = (
            ids[at : at + _EVALUATION_BATCH] for ids in sets.values() for at in range(0, len(ids), _EVALUATION_BATCH)
        )
        counts = {f"{name}/records": len(ids) for name, ids in sets.items() if name}
        metrics = self.algorithm.evaluate(_batch(data, ids) for ids in parts)
        return Evaluation(metrics | counts | {"records": sum(map(len, sets.values()))})

    def state(self) -> dict[str, Any]:
        return {}  # the step says where in the data the run is

    def restore(self, state: dict[str, Any]) -> None:
        pass


def _batch(data: Dataset[Group], ids: Sequence[int]) -> Batch:
    batch = Batch([])
    for index in ids:
        if (group := data[index])[0].num_trained:  # a piece of a corpus may lie wholly between labels
            batch.groups.append([replace(sequence, source=data.source_of(index)) for sequence in group])
            batch.record_ids.append(index)
    return batch
