"""The source of the RL methods: rounds of sampling and scoring, each of which feeds one or more steps."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self

import torch

from burnish.config.schema import Config
from burnish.config.sections import RewardPart
from burnish.data.dataset import Dataset
from burnish.data.groups import Group, TokenSequence
from burnish.data.prompts import Prompt, read_prompt
from burnish.data.readers import Row
from burnish.errors import InputError
from burnish.observe.terminal import note
from burnish.parallel.mesh import current_mesh
from burnish.recipes.base import Recipe
from burnish.rewards.extraction import gold_text, whole_number
from burnish.rewards.mixture import Reward
from burnish.rollout.producer import Attempt, Producer, Writer, attempt_metrics
from burnish.training.method import Evaluation, Work
from burnish.training.passes import Pass

_TRAINING, _EVALUATION, _REFILL = 0, 1, 2  # keep their random streams apart
_MOST_FAILED_ROUNDS = 3


@dataclass
class Batch:
    """One step's share of a round."""

    groups: list[Group]
    metrics: dict[str, Any]
    temperature: float

    def state(self) -> dict[str, Any]:
        groups = [[sequence.state() for sequence in group] for group in self.groups]
        return {"groups": groups, "metrics": self.metrics, "temperature": self.temperature}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        groups = [list(map(TokenSequence.from_state, group)) for group in state["groups"]]
        return cls(groups, state["metrics"], state["temperature"])


class OnlineRecipe(Recipe[Prompt]):
    def __init__(self, config: Config, *, training: bool = True) -> None:
        placement = {
            key: getattr(config, key) for key in ("device", "precision", "forward", "trust_remote_code", "parallel")
        }
        # A wrong name fails before the data is read.
        self.reward = Reward(config.reward or [], placement, config.safety.cost if config.safety else ())
        super().__init__(config, training=training)
        if not config.reward:
            config.reward = [RewardPart(source=self._default_rule())]
            self.reward.add(config.reward[0])
        self.reward.check((p.where, p.columns) for data in (self.data, self.held_out or ()) for p in data)
        automatic = current_mesh().world.once(self.footprint.cache_tokens)
        self.cache_tokens = config.rollout.cache_tokens = config.rollout.cache_tokens or automatic
        room = self.blueprint.max_length - config.rollout.max_new_tokens
        if tight := sum(len(prompt.ids) > room for prompt in self.data):
            note(f"{tight} prompts leave less than rollout.max_new_tokens within max_length; their answers end there.")
        if worked := sum(prompt.had_reply for prompt in self.data):
            note(f"{worked} prompts end with an assistant turn. It is taken off, and the model writes that turn anew.")
        if config.rl.refill and config.epochs and training:
            note("Refilling draws further prompts, so epochs sets the number of steps, not of passes over the data.")
        self._round: list[Batch] = []
        self._age = 0  # steps that the round has fed
        self._drawn = 0  # batches of prompts so far
        self._failed_rounds = 0

    def _default_rule(self) -> str:
        golds = [gold_text(prompt.columns.get("answer")) for prompt in self.data]
        if not any(golds):
            raise InputError("'reward' is missing, and the data has no answer column. Set reward=file.py:function.")
        rule = "number" if all(gold and whole_number(gold) is not None for gold in golds) else "boxed"
        note(f"No reward is set, so the rule {rule} is used, which suits the gold answers.")
        return rule

    def convert(self, row: Row) -> Prompt:
        return read_prompt(row, self.template, self.blueprint.max_length, self.blueprint.vocabulary)

    def sequences(self, record: Prompt) -> Group:
        return [TokenSequence.from_parts(record.ids, [])]

    def length(self, data: Dataset[Prompt]) -> int:
        return min(self.blueprint.max_length, super().length(data) + self.config.rollout.max_new_tokens)

    @property
    def steps_per_epoch(self) -> int:
        return super().steps_per_epoch * self.config.rollout.passes

    def plan_other_models(self) -> int:
        return self.reward.memory()

    def load(self, checkpoint: Path | None) -> None:
        self.reward.load()
        super().load(checkpoint)
        self.producer = Producer(Writer(self.model, self.template, self.cache_tokens), self.reward, self.trace)

    def prepare(self, batch: Batch, groups: list[list[Attempt]]) -> None:
        """Fills `batch` with the sequences to train on, from one step's attempts."""
        raise NotImplementedError

    def passes(self, batch: Batch, step: int) -> list[Pass]:
        raise NotImplementedError

    def work(self, step: int) -> Work:
        samples = []
        if self._age == len(self._round) * self.config.rollout.passes:
            samples = self._sample_round(step)
        batch = self._round[self._age % len(self._round)]
        metrics = {**batch.metrics, "logprob_gap": 0.0, "staleness": self._age}
        self._age += 1
        return Work(self.passes(batch, step), metrics, samples)

    def _sample_round(self, step: int) -> list[dict[str, Any]]:
        config, count = self.config, self.config.rollout.steps_per_round
        if config.epochs:
            count = max(1, min(count, (self.total_steps - step + 1) // config.rollout.passes))
        settings = config.rollout.model_copy(update={"temperature": self._temperature(step)})
        batches = [self._prompts(self._drawn + index) for index in range(count)]
        prompts, drawn = [prompt for batch in batches for prompt in batch], self._drawn + count
        groups = iter(self.producer.produce(prompts, settings, (config.seed, _TRAINING, step)))
        sampled = [list(islice(groups, len(batch))) for batch in batches]
        for own, batch in zip(sampled, batches, strict=True):
            for _ in range(config.rl.refill):
                if sum(map(_differs, own)) >= len(batch) or not any(map(_rewards, own[-len(batch) :])):
                    break
                own += self.producer.produce(self._prompts(drawn), settings, (config.seed, _REFILL, drawn))
                drawn += 1
        attempts = [attempt for own in sampled for group in own for attempt in group]
        self._check_scores(attempts, patient=self._drawn > 0)
        self._round = [
            self._batch(own, len(batch), settings.temperature) for own, batch in zip(sampled, batches, strict=True)
        ]
        self._age, self._drawn = 0, drawn
        return [attempt.record() for attempt in attempts]

    def _prompts(self, batch: int) -> list[Prompt]:
        return [self.data[row] for row in self.order.batch(batch)]

    def _temperature(self, step: int) -> float:
        settings = self.config.rollout
        progress = min(1.0, (step - 1) / (settings.temperature_steps or max(1, self.total_steps - 1)))
        return (
            settings.temperature
            + ((settings.final_temperature or settings.temperature) - settings.temperature) * progress
        )

    def _batch(self, sampled: list[list[Attempt]], size: int, temperature: float) -> Batch:
        """The metrics cover all that was sampled: among the groups that refilling keeps, reward says little."""
        kept = [group for group in sampled if _differs(group)][:size] if self.config.rl.refill else sampled
        metrics = {
            "tokens": sum(len(attempt.prompt.ids) + len(attempt.sample.ids) for group in kept for attempt in group),
            **attempt_metrics([attempt for group in sampled for attempt in group]),
            "flat_groups": sum(not _differs(group) for group in sampled) / len(sampled),
            **({"sampled_groups": len(sampled), "kept_groups": len(kept)} if self.config.rl.refill else {}),
            **({"temperature": temperature} if self.config.rollout.final_temperature else {}),
        }
        self.prepare(batch := Batch([], metrics, temperature), kept)
        return batch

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

    def evaluate(self) -> Evaluation:
        config = self.config
        temperature = config.rollout.temperature if config.eval.temperature is None else config.eval.temperature
        settings = config.rollout.model_copy(update={"group_size": config.eval.samples, "temperature": temperature})
        assert self.held_out is not None
        prompts = [self.held_out[index] for index in self.held_out_indices()]
        groups = self.producer.produce(prompts, settings, (config.seed, _EVALUATION, 0))
        attempts = [attempt for group in groups for attempt in group]
        if all(attempt.score.total is None for attempt in attempts):
            raise InputError(f"Scoring failed for every evaluation sample. The first: {attempts[0].score.error}")
        metrics = {**attempt_metrics(attempts), **self.measure(groups), "records": len(groups)}
        return Evaluation(metrics, [attempt.record() for attempt in attempts])

    def measure(self, groups: list[list[Attempt]]) -> dict[str, Any]:
        """The method's own metrics of an evaluation's samples."""
        return {}

    def state(self) -> dict[str, Any]:
        unfinished = self._age < len(self._round) * self.config.rollout.passes
        batches, age = ([batch.state() for batch in self._round], self._age) if unfinished else ([], 0)
        return {"round": batches, "age": age, "drawn": self._drawn, "failed_rounds": self._failed_rounds}

    def restore(self, state: dict[str, Any]) -> None:
        self._round = [Batch.from_state({"temperature": self.config.rollout.temperature, **b}) for b in state["round"]]
        self._age, self._drawn, self._failed_rounds = state["age"], state["drawn"], state["failed_rounds"]

    def close(self) -> None:
        self.reward.close()


def _rewards(group: list[Attempt]) -> set[float]:
    return {attempt.score.total for attempt in group if attempt.score.total is not None}


def _differs(group: list[Attempt]) -> bool:
    return len(_rewards(group)) > 1


def to_sequence(attempt: Attempt) -> TokenSequence:
    """The sampled ids themselves: text is never tokenised again."""
    sample = attempt.sample
    if len(sample.ids) != len(sample.logprobs):
        raise RuntimeError(f"The sampler gave {len(sample.ids)} tokens and {len(sample.logprobs)} log-probs.")
    sequence = TokenSequence.from_parts(sample.prompt, sample.ids, attempt.score.total or 0.0)
    sequence.attached["sampler_logprobs"] = torch.tensor(sample.logprobs)
    return sequence
