"""The source of the RL methods: rounds of sampling and scoring, each of which feeds one or more steps."""

from dataclasses import dataclass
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
from burnish.recipes.base import Recipe
from burnish.rewards.extraction import gold_text, whole_number
from burnish.rewards.mixture import Reward
from burnish.rollout.producer import Attempt, Producer, Writer, attempt_metrics
from burnish.training.method import Evaluation, Work
from burnish.training.passes import Pass

_TRAINING, _EVALUATION = 0, 1  # keep their random streams apart
_MOST_FAILED_ROUNDS = 3


@dataclass
class Batch:
    """One step's share of a round."""

    groups: list[Group]
    metrics: dict[str, Any]

    def state(self) -> dict[str, Any]:
        return {"groups": [[sequence.state() for sequence in group] for group in self.groups], "metrics": self.metrics}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls([list(map(TokenSequence.from_state, group)) for group in state["groups"]], state["metrics"])


class OnlineRecipe(Recipe[Prompt]):
    def __init__(self, config: Config, *, training: bool = True) -> None:
        placement = {key: getattr(config, key) for key in ("device", "precision", "forward", "trust_remote_code")}
        named = (
            Reward(config.reward, placement) if config.reward else None
        )  # a wrong name fails before the data is read
        super().__init__(config, training=training)
        config.reward = config.reward or [RewardPart(source=self._default_rule())]
        self.reward = named or Reward(config.reward)
        self.reward.check((p.where, p.columns) for data in (self.data, self.held_out or ()) for p in data)
        self.cache_tokens = config.rollout.cache_tokens = config.rollout.cache_tokens or self.footprint.cache_tokens()
        room = self.blueprint.max_length - config.rollout.max_new_tokens
        if tight := sum(len(prompt.ids) > room for prompt in self.data):
            note(f"{tight} prompts leave less than rollout.max_new_tokens within max_length; their answers end there.")
        if worked := sum(prompt.had_reply for prompt in self.data):
            note(f"{worked} prompts end with an assistant turn. It is taken off, and the model writes that turn anew.")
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

    def load(self, checkpoint: Path | None) -> None:
        self.reward.load()
        super().load(checkpoint)
        self.producer = Producer(Writer(self.model, self.template, self.cache_tokens), self.reward, self.trace)

    def prepare(self, groups: list[list[Attempt]]) -> list[Group]:
        """One step's attempts to the sequences to train on."""
        raise NotImplementedError

    def passes(self, groups: list[Group]) -> list[Pass]:
        raise NotImplementedError

    def work(self, step: int) -> Work:
        samples = []
        if self._age == len(self._round) * self.config.rollout.passes:
            samples = self._sample_round(step)
        batch = self._round[self._age % len(self._round)]
        metrics = {**batch.metrics, "logprob_gap": 0.0, "staleness": self._age}
        self._age += 1
        return Work(self.passes(batch.groups), metrics, samples)

    def _sample_round(self, step: int) -> list[dict[str, Any]]:
        config, count = self.config, self.config.rollout.steps_per_round
        if config.epochs:
            count = max(1, min(count, config.epochs * self.order.batches_per_epoch - self._drawn))
        batches = [[self.data[row] for row in self.order.batch(self._drawn + index)] for index in range(count)]
        prompts = [prompt for batch in batches for prompt in batch]
        groups = self.producer.produce(prompts, config.rollout, (config.seed, _TRAINING, step))
        attempts = [attempt for group in groups for attempt in group]
        self._check_scores(attempts, patient=self._drawn > 0)
        remaining = iter(groups)
        self._round = [self._batch([next(remaining) for _ in batch]) for batch in batches]
        self._age, self._drawn = 0, self._drawn + count
        return [attempt.record() for attempt in attempts]

    def _batch(self, groups: list[list[Attempt]]) -> Batch:
        attempts = [attempt for group in groups for attempt in group]
        flat = sum(len({attempt.score.total for attempt in group} - {None}) < 2 for group in groups)
        tokens = sum(len(attempt.prompt.ids) + len(attempt.sample.ids) for attempt in attempts)
        return Batch(
            self.prepare(groups), {"tokens": tokens, **attempt_metrics(attempts), "flat_groups": flat / len(groups)}
        )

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
        return Evaluation({**attempt_metrics(attempts), "records": len(groups)}, [a.record() for a in attempts])

    def state(self) -> dict[str, Any]:
        unfinished = self._age < len(self._round) * self.config.rollout.passes
        batches, age = ([batch.state() for batch in self._round], self._age) if unfinished else ([], 0)
        return {"round": batches, "age": age, "drawn": self._drawn, "failed_rounds": self._failed_rounds}

    def restore(self, state: dict[str, Any]) -> None:
        self._round = list(map(Batch.from_state, state["round"]))
        self._age, self._drawn, self._failed_rounds = state["age"], state["drawn"], state["failed_rounds"]

    def close(self) -> None:
        self.reward.close()


def to_sequence(attempt: Attempt) -> TokenSequence:
    """The sampled ids themselves: text is never tokenised again."""
    sample = attempt.sample
    if len(sample.ids) != len(sample.logprobs):
        raise RuntimeError(f"The sampler gave {len(sample.ids)} tokens and {len(sample.logprobs)} log-probs.")
    sequence = TokenSequence.from_parts(sample.prompt, sample.ids, attempt.score.total or 0.0)
    sequence.attached["sampler_logprobs"] = torch.tensor(sample.logprobs)
    return sequence
