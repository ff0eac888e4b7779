"""Which prompts are sampled when. Workers are asked for rollout batches as early as the staleness bound allows."""

from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from burnish.config.sections import Rollout
from burnish.data.dataset import Dataset
from burnish.data.groups import Group
from burnish.data.order import Order
from burnish.data.prompts import Prompt
from burnish.errors import BurnishError, InputError
from burnish.observe.terminal import logger
from burnish.parallel.mesh import current_mesh
from burnish.rewards.base import DOES_NOT_APPLY
from burnish.rollout.episodes import Episode, Groups, failure_report, flat, has_variance
from burnish.rollout.local import Request, RolloutBatch, Rollouts
from burnish.signals import Stopping, stop_is_requested

TRAINING, EVALUATION, DYNAMIC_SAMPLING, RETRY = range(4)  # keep their random streams apart
# A step's tries: where scoring fails, and where no reward applies to its prompts.
_MOST_TRIES, _MOST_SKIPS = 4, 10


@dataclass
class _Planned:
    """A rollout batch that no step has used yet."""

    step: int  # the first that it feeds
    batches: range  # of prompts
    ticket: Any = None
    result: RolloutBatch | None = None


@dataclass
class Minibatch:
    """One step's share of a rollout batch. Dynamic sampling may have added groups beyond `size`."""

    groups: Groups
    size: int
    temperature: float
    gap: float
    resampled: int = 0  # samples that were thrown away, since too few of them had a score
    given: list[Group] = field(default_factory=list)  # its records that have their replies already


@dataclass
class RolloutSchedule:
    rollouts: Rollouts
    data: Dataset[Prompt | Group]
    order: Order
    settings: Rollout
    seed: int
    total_steps: int
    ends_with_data: bool  # whether the last rollout batch is cut short, so that no prompt comes again
    extra_batches: int  # that dynamic sampling may draw for a step
    least_scored: int  # episodes that some group needs
    drawn: int  # batches of prompts so far
    _ahead: list[_Planned] = field(default_factory=list)

    def submit_ahead(self, step: int, steps_in_hand: int) -> None:
        """Before each step. The weights that sample a batch follow from its step alone, so runs repeat."""
        settings = self.settings
        start = step + steps_in_hand + sum(len(planned.batches) for planned in self._ahead) * settings.passes
        while start <= min(self.total_steps, step + settings.lead):
            left = max(1, (self.total_steps - start + 1) // settings.passes)
            count = min(left, settings.steps_per_round) if self.ends_with_data else settings.steps_per_round
            self._ahead.append(_Planned(start, range(self.drawn, self.drawn + count)))
            start, self.drawn = start + count * settings.passes, self.drawn + count
        for planned in self._ahead:
            if planned.ticket is None and planned.result is None and planned.step <= step + settings.lead:
                prompts, seed = self._prompts(planned.batches), (self.seed, TRAINING, planned.step)
                planned.ticket = self.rollouts.submit(Request(prompts, self._settings(planned.step), seed, step - 1))

    def take(self) -> list[Minibatch]:
        """The next rollout batch. If this raises, a resumed run samples it again."""
        planned, drawn = self._ahead[0], self.drawn
        ticket, result, planned.ticket, planned.result = planned.ticket, planned.result, None, None
        result = result or self.rollouts.collect(ticket)
        groups, temperature = iter(result.groups), self._settings(planned.step).temperature
        minibatches = []
        for rows in map(self.order.batch, planned.batches):
            given = [record for row in rows if not isinstance(record := self.data[row], Prompt)]
            size = len(rows) - len(given)
            minibatches.append(Minibatch(list(islice(groups, size)), size, temperature, result.gap, given=given))
        for place, minibatch in enumerate(minibatches):
            drawn = self._sample_until_scored(minibatch, planned.step, place, drawn)
            drawn = self._sample_until_varied(minibatch, planned.step, drawn)
        episodes = [episode for minibatch in minibatches for episode in flat(minibatch.groups)]
        if not all(episode.is_scored for episode in episodes):
            logger.warning(f"some samples are left out, as {failure_report(episodes)}")
        self._ahead, self.drawn = self._ahead[1:], drawn
        return minibatches

    def _prompts(self, batches: range) -> list[Prompt]:
        records = (self.data[row] for number in batches for row in self.order.batch(number))
        return [record for record in records if isinstance(record, Prompt)]

    def _settings(self, step: int) -> Rollout:
        settings = self.settings
        epochs = (settings.temperature_epochs or 0) * self.order.batches_per_epoch * settings.passes
        progress = min(1.0, (step - 1) / (settings.temperature_steps or epochs or max(1, self.total_steps - 1)))
        change = (settings.final_temperature or settings.temperature) - settings.temperature
        return settings.updated({"temperature": settings.temperature + change * progress})

    def _sample_now(self, prompts: list[Prompt], step: int, *stream: int) -> Groups:
        request = Request(prompts, self._settings(step), (self.seed, *stream), step - 1)
        return self.rollouts.collect(self.rollouts.submit(request)).groups

    def _sample_until_varied(self, minibatch: Minibatch, step: int, drawn: int) -> int:
        """Dynamic sampling: adds groups until enough have rewards that differ. Returns the batches drawn by then."""
        for _ in range(self.extra_batches):
            can_score = any(episode.is_scored for episode in flat(minibatch.groups[-minibatch.size :]))
            if sum(map(has_variance, minibatch.groups)) >= minibatch.size or not can_score:
                break
            minibatch.groups += self._sample_now(self._prompts(range(drawn, drawn + 1)), step, DYNAMIC_SAMPLING, drawn)
            drawn += 1
        return drawn

    def _sample_until_scored(self, minibatch: Minibatch, step: int, place: int, drawn: int) -> int:
        """Replaces groups that cannot feed a step, and returns the batches drawn by then.

        The same prompts are tried again, so that an outage uses up none. The last try takes new ones, in case
        the prompts are the cause.
        """
        tries = 1
        while minibatch.groups and not self._can_feed_step(minibatch.groups):
            episodes, uncovered = flat(minibatch.groups), not _covered(minibatch.groups)
            never_worked = step == 1 and not uncovered and not any(episode.is_scored for episode in episodes)
            if never_worked or tries >= (_MOST_SKIPS if uncovered else _MOST_TRIES):
                start = f"After {tries} tries, " if tries > 1 else "In the first step, "
                raise InputError(start + failure_report(episodes, advise=True))
            if any(current_mesh().world.gather(stop_is_requested())):
                raise Stopping
            logger.warning(f"sampling again, as {failure_report(episodes)}")
            prompts = [group[0].prompt for group in minibatch.groups]
            if uncovered or tries + 1 >= _MOST_TRIES:
                prompts, drawn = self._prompts(range(drawn, drawn + 1)), drawn + 1
            minibatch.groups = self._sample_now(prompts, step, RETRY, step, place, tries)
            minibatch.resampled, tries = minibatch.resampled + len(episodes), tries + 1
        return drawn

    def _can_feed_step(self, groups: Groups) -> bool:
        """Not if most samples failed: the few that are left are no fair sample of the policy."""
        covered = _covered(groups)
        scored = [sum(episode.is_scored for episode in group) for group in covered]
        return max(scored, default=0) >= self.least_scored and 2 * sum(scored) >= sum(map(len, covered))

    def state(self) -> dict[str, Any]:
        """Waits for the batches under way, since the weights that sample them will be gone."""
        ahead = []
        for planned in self._ahead:
            entry: dict[str, Any] = {"step": planned.step, "batches": [planned.batches.start, planned.batches.stop]}
            if planned.ticket is not None and planned.result is None:
                with suppress(BurnishError):  # the step that needs it raises this again
                    planned.result = self.rollouts.collect(planned.ticket)
            if result := planned.result:
                entry |= {"groups": [list(map(Episode.state, group)) for group in result.groups], "gap": result.gap}
            ahead.append(entry)
        return {"ahead": ahead, "drawn": self.drawn}

    def restore(self, state: dict[str, Any]) -> None:
        self.drawn = state["drawn"]
        for entry in state["ahead"]:
            self._ahead.append(planned := _Planned(entry["step"], range(*entry["batches"])))
            if "groups" in entry:
                planned.result = RolloutBatch.from_states(self._prompts(planned.batches), entry["groups"], entry["gap"])


def _covered(groups: Groups) -> Groups:
    """Without the prompts that no reward applies to."""
    return [group for group in groups if any(episode.score.error != DOES_NOT_APPLY for episode in group)]
