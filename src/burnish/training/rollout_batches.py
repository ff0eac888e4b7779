"""The source of the RL methods: rollout batches, each of which feeds one or more steps."""

from dataclasses import replace
from itertools import compress
from typing import Any

from burnish.algorithms.interface import Batch, OnlineAlgorithm
from burnish.data.groups import TokenSequence
from burnish.data.prompts import Prompt
from burnish.engine.passes import Metrics
from burnish.errors import InputError
from burnish.objectives.estimates import pass_rates, reward_interval
from burnish.observe.terminal import logger
from burnish.rewards.figures import mean, totals_or_worst
from burnish.rollout.episodes import Groups, episode_metrics, failure_report, flat, has_variance
from burnish.rollout.local import Request, Rollouts
from burnish.rollout.schedule import EVALUATION, Minibatch, RolloutSchedule
from burnish.training.batches import Evaluation, Samples
from burnish.training.job import Job


class RolloutBatches:
    def __init__(self, job: Job, algorithm: OnlineAlgorithm, rollouts: Rollouts) -> None:
        config, self._job, self._algorithm, self._rollouts = job.config, job, algorithm, rollouts
        self._schedule = RolloutSchedule(
            *(rollouts, job.data, job.order, config.rollout, config.seed, job.total_steps),
            ends_with_data=bool(config.epochs),
            extra_batches=config.rl.refill if job.plan.trusts_samples else 0,
            least_scored=config.least_scored,
            drawn=config.start_step // config.rollout.passes,
        )
        self._batches: list[Batch] = []  # one for each step of the rollout batch in hand
        self._age = 0  # steps that they have fed

    @property
    def _steps_in_hand(self) -> int:
        return len(self._batches) * self._job.config.rollout.passes - self._age

    def next(self, step: int) -> tuple[Batch, Metrics, Samples]:
        """If this raises, `state` still describes the step before."""
        self._schedule.submit_ahead(step, self._steps_in_hand)
        samples = []
        if not self._steps_in_hand:
            minibatches = self._schedule.take()
            together = [[one] for one in minibatches] if self._job.config.rl.statistics == "step" else [minibatches]
            self._batches, self._age = [batch for some in together for batch in self._prepare(some, step)], 0
            samples = [episode.record() for minibatch in minibatches for episode in flat(minibatch.groups)]
        batch = self._batches[self._age % len(self._batches)]
        metrics = batch.metrics | {"staleness": batch.metrics["staleness"] + self._age}
        self._age += 1
        return batch, metrics, samples

    def _prepare(self, minibatches: list[Minibatch], step: int) -> list[Batch]:
        """These share their statistics, such as a baseline."""
        kept, metrics = zip(*(self._select(minibatch, step) for minibatch in minibatches), strict=True)
        prepared = self._algorithm.prepare([g for groups in kept for g in groups], minibatches[0].temperature, step)
        is_stale = self._job.plan.trusts_samples and any(measured["staleness"] for measured in metrics)
        batches = []
        for groups, measured in zip(kept, metrics, strict=True):
            sequences = {episode.sequence for episode in flat(groups) if episode.samples}
            for sequence in sequences:
                sequence.stale = is_stale
            share = [group for group in prepared.groups if group[0] in sequences]
            batches.append(Batch(share, prepared.metrics | measured, prepared.temperature))
        return batches

    def _select(self, minibatch: Minibatch, step: int) -> tuple[Groups, Metrics]:
        """The metrics cover all that was sampled: among the groups that dynamic sampling keeps, reward says little."""
        sampled, is_dynamic = minibatch.groups, bool(self._schedule.extra_batches)
        kept = [group for group in sampled if has_variance(group)][: minibatch.size] if is_dynamic else sampled
        return kept, {
            "tokens": sum(len(episode.sequence.ids) for episode in flat(kept) if episode.samples),
            **episode_metrics(flat(sampled)),
            "flat_groups": sum(not has_variance(group) for group in sampled) / len(sampled),
            **({"sampled_groups": len(sampled), "kept_groups": len(kept)} if is_dynamic else {}),
            **({"temperature": minibatch.temperature} if self._job.config.rollout.final_temperature else {}),
            **({"resampled": minibatch.resampled} if minibatch.resampled else {}),
            "logprob_gap": minibatch.gap,
            "staleness": max(step - 1 - group[0].version for group in sampled),
        }

    def evaluate(self, steps_done: int) -> Evaluation:
        assert self._job.held_out
        prompts = [self._job.held_out[index] for index in self._job.datasets.evaluated_ids()]
        return self._evaluation_of(self._sample_held_out(prompts, steps_done), steps_done)

    def _sample_held_out(self, prompts: list[Prompt], steps_done: int) -> Groups:
        config = self._job.config
        temperature = config.rollout.temperature if config.eval.temperature is None else config.eval.temperature
        settings = config.rollout.updated({"group_size": config.eval.samples, "temperature": temperature})
        request = Request(prompts, settings, (config.seed, EVALUATION, 0), steps_done)
        return self._rollouts.collect(self._rollouts.submit(request)).groups

    def _evaluation_of(self, groups: Groups, steps_done: int) -> Evaluation:
        config, data, reward = self._job.config, self._job.held_out, self._job.reward
        assert data and reward
        size, sources = config.eval.samples, list(map(data.source_of, self._job.datasets.evaluated_ids()))
        episodes = flat(groups)
        if not any(episode.is_scored for episode in episodes):
            raise InputError(f"In the evaluation, {failure_report(episodes, advise=True)}")
        if not all(episode.is_scored for episode in episodes):
            logger.warning(f"in the evaluation, where a failure counts as the worst score, {failure_report(episodes)}")
        scores = [episode.score for episode in episodes]
        rewards, correct = _in_groups(totals_or_worst(scores), size), reward.correct(scores, config.eval.passing)
        if correct is None and (size > 1 or len(reward.parts) > 1) and not steps_done:
            logger.info(
                "No reward says what is correct, so there is no pass@k. reward.correctness=true marks one that does."
            )
        sampled = (
            [replace(episode.sequence, source=source) for episode in group if episode.samples]
            for group, source in zip(groups, sources, strict=True)
        )
        batch = Batch(list(filter(None, sampled)), temperature=config.rollout.temperature)
        passed = _in_groups(correct or [], size)
        metrics = _figures(groups, rewards, passed) | self._algorithm.evaluate([batch])
        for name in filter(None, dict.fromkeys(sources)):
            chosen = [source == name for source in sources]
            figures = _figures(*(list(compress(values, chosen)) for values in (groups, rewards, passed)))
            metrics |= {f"{name}/{key}": value for key, value in figures.items()}
        places = (f"{source}/{group[0].prompt.where}" for source, group in zip(sources, groups, strict=True))
        means = {place: sum(totals) / size for place, totals in zip(places, rewards, strict=True)}
        labels = [{"set": name} if name else {} for name in sources for _ in range(size)]
        lines = [episode.record() | label for episode, label in zip(episodes, labels, strict=True)]
        return Evaluation(metrics, lines, means)

    def state(self) -> dict[str, Any]:
        batches, age = (self._batches, self._age) if self._steps_in_hand else ([], 0)
        return {"round": list(map(_state_of, batches)), "age": age, **self._schedule.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self._batches, self._age = list(map(_from_state, state["round"])), state["age"]
        self._schedule.restore(state)


def _figures(groups: Groups, rewards: list[list[float]], passed: list[list[bool]]) -> Metrics:
    return {
        **episode_metrics(flat(groups)),
        **reward_interval(rewards),
        "reward": mean(total for totals in rewards for total in totals),  # a failure is the worst of all sets
        **(pass_rates(passed) if passed else {}),
        "records": len(groups),
    }


def _state_of(batch: Batch) -> dict[str, Any]:
    groups = [[sequence.state() for sequence in group] for group in batch.groups]
    return {"groups": groups, "metrics": batch.metrics, "temperature": batch.temperature}


def _from_state(state: dict[str, Any]) -> Batch:
    groups = [list(map(TokenSequence.from_state, group)) for group in state["groups"]]
    return Batch(groups, state["metrics"], state["temperature"])


def _in_groups(values: list[Any], size: int) -> list[list[Any]]:
    return [values[start : start + size] for start in range(0, len(values), size)]
