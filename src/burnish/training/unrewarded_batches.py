"""Rollout batches for distillation with no `reward`. Its rows that have replies join the samples as they are."""

from dataclasses import dataclass, replace
from typing import Any

from burnish.algorithms.interface import Batch, OnlineAlgorithm
from burnish.data.prompts import Prompt
from burnish.engine.passes import Metrics
from burnish.errors import InputError
from burnish.observe.terminal import logger
from burnish.rewards.base import DOES_NOT_APPLY, Score
from burnish.rollout.episodes import Episode, Groups, episode_metrics, failure_report, flat
from burnish.rollout.local import Request, RolloutBatch, Rollouts
from burnish.rollout.schedule import Minibatch
from burnish.training.batches import Evaluation, Samples
from burnish.training.job import Job
from burnish.training.rollout_batches import RolloutBatches

_REWARD_METRICS = ("reward", "no_answer", "timed_out", "flat_groups")


@dataclass(frozen=True)
class _NeedingNoScore:
    """An episode that nothing scores is sound, unlike one that crashed. A request may have no prompts."""

    rollouts: Rollouts

    def submit(self, request: Request) -> list[Any]:
        return [self.rollouts.submit(request)] if request.prompts else []

    def collect(self, ticket: list[Any]) -> RolloutBatch:
        batch = self.rollouts.collect(ticket[0]) if ticket else RolloutBatch([])
        return replace(batch, groups=[list(map(_as_sound, group)) for group in batch.groups])


def _as_sound(episode: Episode) -> Episode:
    return replace(episode, score=Score(0.0, {})) if episode.score.error == DOES_NOT_APPLY else episode


class UnrewardedBatches(RolloutBatches):
    def __init__(self, job: Job, algorithm: OnlineAlgorithm, rollouts: Rollouts) -> None:
        super().__init__(job, algorithm, _NeedingNoScore(rollouts))

    def next(self, step: int) -> tuple[Batch, Metrics, Samples]:
        batch, metrics, samples = super().next(step)
        return batch, _without_reward(metrics), list(map(_line_without_reward, samples))

    def _prepare(self, minibatches: list[Minibatch], step: int) -> list[Batch]:
        batches = super()._prepare(minibatches, step)
        for batch, minibatch in zip(batches, minibatches, strict=True):
            batch.groups += minibatch.given
            batch.metrics["tokens"] += sum(len(sequence.ids) for group in minibatch.given for sequence in group)
        return batches

    def _select(self, minibatch: Minibatch, step: int) -> tuple[Groups, Metrics]:
        if not minibatch.groups:
            return [], {"tokens": 0, "completion_tokens": 0, "staleness": 0}
        return super()._select(minibatch, step)

    def evaluate(self, steps_done: int) -> Evaluation:
        data, ids = self._job.held_out, self._job.datasets.evaluated_ids()
        assert data
        records = [data[index] for index in ids]
        sampled = self._sample_held_out([record for record in records if isinstance(record, Prompt)], steps_done)
        episodes = flat(sampled)
        if any(episode.score.parts for episode in episodes):  # an environment's or an agent's own reward
            return self._evaluation_of(sampled, steps_done)
        if episodes and not any(episode.is_scored for episode in episodes):
            raise InputError(f"In the evaluation, {failure_report(episodes)}")
        if not all(episode.is_scored for episode in episodes):
            logger.warning(f"in the evaluation, {failure_report(episodes)}")
        batch, remaining = Batch([], temperature=self._job.config.rollout.temperature), iter(sampled)
        for index, record in zip(ids, records, strict=True):
            group = [e.sequence for e in next(remaining) if e.is_scored] if isinstance(record, Prompt) else record
            batch.groups += [[replace(sequence, source=data.source_of(index)) for sequence in group]] if group else []
        metrics = self._algorithm.evaluate([batch]) | (_without_reward(episode_metrics(episodes)) if episodes else {})
        metrics |= {f"{name}/records": len(rows) for name, rows in self._job.datasets.evaluated_sets().items() if name}
        sources = [data.source_of(index) for index in ids if isinstance(data[index], Prompt)]
        lines = [
            _line_without_reward(episode.record()) | ({"set": name} if name else {})
            for group, name in zip(sampled, sources, strict=True)
            for episode in group
        ]
        return Evaluation(metrics | {"records": len(ids)}, lines)


def _without_reward(metrics: Metrics) -> Metrics:
    if any(name.startswith("reward/") for name in metrics):
        return metrics
    return {name: value for name, value in metrics.items() if name not in _REWARD_METRICS}


def _line_without_reward(line: dict[str, Any]) -> dict[str, Any]:
    return line if line["rewards"] else line | {"reward": None}
