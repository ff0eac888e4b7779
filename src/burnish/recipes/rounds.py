"""Which prompts are sampled when. With producers, rounds are ordered ahead as far as the staleness bound allows."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from burnish.config.schema import Config
from burnish.config.sections import Rollout
from burnish.data.dataset import Dataset
from burnish.data.order import Order
from burnish.data.prompts import Prompt
from burnish.errors import BurnishError, InputError
from burnish.observe.terminal import note
from burnish.parallel.mesh import current_mesh
from burnish.rewards.mixture import DOES_NOT_APPLY
from burnish.rollout.producer import Episode
from burnish.rollout.sources import Sampled, Source
from burnish.signals import Stopping, stop_is_requested

TRAINING, EVALUATION, REFILL, RETRY = range(4)  # keep their random streams apart
# A step's tries: where scoring fails, and where no reward applies to its prompts.
_MOST_TRIES, _MOST_SKIPS = 4, 10


@dataclass
class _Round:
    step: int  # the first that it feeds
    batches: range
    collect: Callable[[], Sampled] | None = None


@dataclass
class Draw:
    """All that was sampled for one step, which wants `size` groups."""

    groups: list[list[Episode]]
    size: int
    temperature: float
    gap: float
    resampled: int = 0  # samples that were thrown away, since too few of them had a score


class Rounds:
    def __init__(self, config: Config, data: Dataset[Prompt], order: Order, total_steps: int, source: Source) -> None:
        self._config, self._data, self._order, self._total, self._source = config, data, order, total_steps, source
        self._ahead: list[_Round] = []
        self._drawn = config.start_step // config.rollout.passes  # batches of prompts so far

    def order_ahead(self, step: int, steps_in_hand: int) -> None:
        """Before each step. The version that samples a round follows from its step alone, so runs repeat."""
        rollout = self._config.rollout
        start = step + steps_in_hand + sum(len(own.batches) for own in self._ahead) * rollout.passes
        while start <= min(self._total, step + rollout.lead):
            left = max(1, (self._total - start + 1) // rollout.passes)
            count = min(left, rollout.steps_per_round) if self._config.epochs else rollout.steps_per_round
            self._ahead.append(_Round(start, range(self._drawn, self._drawn + count)))
            start, self._drawn = start + count * rollout.passes, self._drawn + count
        for own in (own for own in self._ahead if not own.collect and own.step <= step + rollout.lead):
            key = self._config.seed, TRAINING, own.step
            own.collect = self._source.order(self._prompts(own.batches), self._settings(own.step), key, step - 1)

    def take(self) -> list[Draw]:
        """The next round. If this raises, a resumed run samples it again."""
        own, drawn = self._ahead[0], self._drawn
        collect, own.collect, settings = own.collect, None, self._settings(own.step)
        assert collect
        groups, sizes = iter((sampled := collect()).groups), [len(self._order.batch(number)) for number in own.batches]
        draws = [Draw(list(islice(groups, size)), size, settings.temperature, sampled.gap) for size in sizes]
        for place, draw in enumerate(draws):
            drawn = self._sample_until_scored(draw, own.step, place, drawn)
            for _ in range(self._config.refills):
                if sum(map(differs, draw.groups)) >= draw.size or not any(map(_outcomes, draw.groups[-draw.size :])):
                    break
                prompts, key = self._prompts(range(drawn, drawn + 1)), (self._config.seed, REFILL, drawn)
                draw.groups.extend(self._source.order(prompts, settings, key, own.step - 1)().groups)
                drawn += 1
        attempts = [attempt for draw in draws for group in draw.groups for attempt in group]
        if any(attempt.score.total is None for attempt in attempts):
            note(f"Warning: some samples are left out, as {failure_report(attempts)}")
        self._ahead, self._drawn = self._ahead[1:], drawn
        return draws

    def _prompts(self, batches: range) -> list[Prompt]:
        return [self._data[row] for number in batches for row in self._order.batch(number)]

    def _settings(self, step: int) -> Rollout:
        settings = self._config.rollout
        epochs = (settings.temperature_epochs or 0) * self._order.batches_per_epoch * settings.passes
        progress = min(1.0, (step - 1) / (settings.temperature_steps or epochs or max(1, self._total - 1)))
        change = (settings.final_temperature or settings.temperature) - settings.temperature
        return settings.model_copy(update={"temperature": settings.temperature + change * progress})

    def _sample_until_scored(self, draw: Draw, step: int, place: int, drawn: int) -> int:
        """Replaces the groups of a draw that cannot feed a step, and returns the batches drawn by then.

        The same prompts are tried again, so that an outage uses up none. The last try takes new ones, in case
        the prompts are the cause.
        """
        tries = 1
        while not self._can_feed_step(draw.groups):
            attempts = [attempt for group in draw.groups for attempt in group]
            uncovered = not _covered(draw.groups)
            never_worked = step == 1 and not uncovered and not _outcomes(attempts)
            if never_worked or tries >= (_MOST_SKIPS if uncovered else _MOST_TRIES):
                start = f"After {tries} tries, " if tries > 1 else "In the first step, "
                raise InputError(start + failure_report(attempts, advise=True))
            if any(current_mesh().world.gather(stop_is_requested())):
                raise Stopping
            note(f"Warning: sampling again, as {failure_report(attempts)}")
            prompts = [group[0].prompt for group in draw.groups]
            if uncovered or tries + 1 >= _MOST_TRIES:
                prompts, drawn = self._prompts(range(drawn, drawn + 1)), drawn + 1
            key = self._config.seed, RETRY, step, place, tries
            draw.groups = self._source.order(prompts, self._settings(step), key, step - 1)().groups
            draw.resampled, tries = draw.resampled + len(attempts), tries + 1
        return drawn

    def _can_feed_step(self, groups: list[list[Episode]]) -> bool:
        """Not if most samples failed: the few that are left are no fair sample of the policy."""
        config, covered = self._config, _covered(groups)
        scored = [sum(attempt.score.total is not None for attempt in group) for group in covered]
        least = 2 if config.method == "grpo" and config.rl.baseline in ("group", "leave_one_out") else 1
        return max(scored, default=0) >= least and 2 * sum(scored) >= sum(map(len, covered))

    def state(self) -> dict[str, Any]:
        """Waits for the rounds under way, since the weights that sample them will be gone."""
        ahead = []
        for own in self._ahead:
            entry: dict[str, Any] = {"step": own.step, "batches": [own.batches.start, own.batches.stop]}
            with suppress(BurnishError):  # the step that needs it raises this again
                if own.collect:
                    own.collect = _ready(sampled := own.collect())
                    entry |= {"groups": [[a.state() for a in group] for group in sampled.groups], "gap": sampled.gap}
            ahead.append(entry)
        return {"ahead": ahead, "drawn": self._drawn}

    def restore(self, state: dict[str, Any]) -> None:
        self._drawn = state["drawn"]
        for entry in state["ahead"]:
            self._ahead.append(own := _Round(entry["step"], range(*entry["batches"])))
            if "groups" in entry:
                pairs = zip(self._prompts(own.batches), entry["groups"], strict=True)
                own.collect = _ready(
                    Sampled([[Episode.from_state(p, a) for a in group] for p, group in pairs], entry["gap"])
                )


def _ready(sampled: Sampled) -> Callable[[], Sampled]:
    return lambda: sampled


def _covered(groups: list[list[Episode]]) -> list[list[Episode]]:
    """Without the prompts that no reward applies to."""
    return [group for group in groups if any(attempt.score.error != DOES_NOT_APPLY for attempt in group)]


def failure_report(attempts: list[Episode], *, advise: bool = False) -> str:
    failed = [attempt for attempt in attempts if attempt.score.total is None]
    first = f"The first, from {failed[0].prompt.where}: {failed[0].score.error}"
    advice = (
        "\nA reward should return a low score, such as 0, for a completion that it cannot read or that is wrong, "
        "and None only for a row that it does not apply to."
    )
    return f"scoring failed for {len(failed)} of {len(attempts)} samples. {first}{advice if advise else ''}"


def _outcomes(group: list[Episode]) -> set[tuple[float, float | None]]:
    return {(attempt.score.total, attempt.score.cost) for attempt in group if attempt.score.total is not None}


def differs(group: list[Episode]) -> bool:
    return len(_outcomes(group)) > 1
