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
from burnish.rollout.producer import Attempt
from burnish.rollout.sources import Sampled, Source

TRAINING, EVALUATION, REFILL = 0, 1, 2  # keep their random streams apart
_MOST_FAILED_ROUNDS = 3


@dataclass
class _Round:
    step: int  # the first that it feeds
    batches: range
    collect: Callable[[], Sampled] | None = None


@dataclass(frozen=True)
class Draw:
    """All that was sampled for one step, which wants `size` groups."""

    groups: list[list[Attempt]]
    size: int
    temperature: float
    gap: float


class Rounds:
    def __init__(self, config: Config, data: Dataset[Prompt], order: Order, total_steps: int, source: Source) -> None:
        self._config, self._data, self._order, self._total, self._source = config, data, order, total_steps, source
        self._ahead: list[_Round] = []
        self._drawn = config.start_step // config.rollout.passes  # batches of prompts so far
        self._failed_rounds = 0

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
        for draw in draws:
            for _ in range(self._config.refills):
                if sum(map(differs, draw.groups)) >= draw.size or not any(map(_rewards, draw.groups[-draw.size :])):
                    break
                prompts, key = self._prompts(range(drawn, drawn + 1)), (self._config.seed, REFILL, drawn)
                draw.groups.extend(self._source.order(prompts, settings, key, own.step - 1)().groups)
                drawn += 1
        self._check_scores([a for draw in draws for group in draw.groups for a in group], patient=own.step > 1)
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

    def _check_scores(self, attempts: list[Attempt], *, patient: bool) -> None:
        """A reward that has worked gets a few rounds to recover. One that never has stops the run at once."""
        failed = [attempt for attempt in attempts if attempt.score.total is None]
        rounds = self._failed_rounds + 1 if len(failed) == len(attempts) else 0
        cause = f"The first, from {failed[0].prompt.where}: {failed[0].score.error}" if failed else ""
        if rounds >= (_MOST_FAILED_ROUNDS if patient else 1):
            raise InputError(f"Scoring failed for all {len(attempts)} samples. {cause}")
        if failed:
            note(f"Warning: scoring failed for {len(failed)} of {len(attempts)} samples, which are left out. {cause}")
        self._failed_rounds = rounds

    def state(self) -> dict[str, Any]:
        """Waits for the rounds under way, since the weights that sample them will be gone."""
        ahead = []
        for own in self._ahead:
            entry: dict[str, Any] = {"step": own.step, "batches": [own.batches.start, own.batches.stop]}
            with suppress(BurnishError):  # the step that needs it raises this again
                if own.collect:
                    own.collect = _ready(sampled := own.collect())
                    if any(map(_rewards, sampled.groups)):
                        entry |= {
                            "groups": [[a.state() for a in group] for group in sampled.groups],
                            "gap": sampled.gap,
                        }
            ahead.append(entry)
        return {"ahead": ahead, "drawn": self._drawn, "failed_rounds": self._failed_rounds}

    def restore(self, state: dict[str, Any]) -> None:
        self._drawn, self._failed_rounds = state["drawn"], state["failed_rounds"]
        for entry in state.get("ahead", ()):
            self._ahead.append(own := _Round(entry["step"], range(*entry["batches"])))
            if "groups" in entry:
                pairs = zip(self._prompts(own.batches), entry["groups"], strict=True)
                own.collect = _ready(
                    Sampled([[Attempt.from_state(p, a) for a in group] for p, group in pairs], entry["gap"])
                )


def _ready(sampled: Sampled) -> Callable[[], Sampled]:
    return lambda: sampled


def _rewards(group: list[Attempt]) -> set[float]:
    return {attempt.score.total for attempt in group if attempt.score.total is not None}


def differs(group: list[Attempt]) -> bool:
    return len(_rewards(group)) > 1
