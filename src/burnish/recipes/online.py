"""The source of the RL methods: rounds of sampling and scoring, each of which feeds one or more steps."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from burnish.config.rewards import RewardPart
from burnish.config.schema import Config
from burnish.data.dataset import Dataset, Part
from burnish.data.groups import Group, TokenSequence
from burnish.data.prompts import Prompt, PromptReader
from burnish.data.records import Reader
from burnish.engine.passes import Pass
from burnish.errors import InputError
from burnish.objectives.estimates import pass_rates, reward_interval
from burnish.observe.terminal import note
from burnish.parallel.mesh import current_mesh
from burnish.recipes.base import Recipe
from burnish.recipes.gold_answers import with_readable_gold
from burnish.recipes.rounds import EVALUATION, Draw, Rounds, differs, failure_report
from burnish.rewards.figures import totals_or_worst
from burnish.rewards.mixture import Reward
from burnish.rewards.rules import default_rule
from burnish.rewards.trainer_state import TrainerState
from burnish.rollout.producer import Episode, Producer, Writer, attempt_metrics
from burnish.rollout.sources import OtherModels, OwnModel, Source, check_samplers
from burnish.rollout.worker import Setup
from burnish.store.checkpoints import Checkpoint
from burnish.training.method import Evaluation, Work


@dataclass
class Batch:
    """One step's share of a round."""

    groups: list[Group]
    metrics: dict[str, Any]
    temperature: float
    idle: set[TokenSequence] | None = None  # as in `Pass`, once it is known

    def state(self) -> dict[str, Any]:
        groups = [[sequence.state() for sequence in group] for group in self.groups]
        return {"groups": groups, "metrics": self.metrics, "temperature": self.temperature}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        groups = [list(map(TokenSequence.from_state, group)) for group in state["groups"]]
        return cls(groups, state["metrics"], state["temperature"])


class OnlineRecipe(Recipe[Prompt]):
    def __init__(self, config: Config, *, training: bool = True) -> None:
        self.reward = Reward.of(config)  # a wrong name fails before the data is read
        super().__init__(config, training=training)
        self.reward.check((p.where, p.columns) for data in (self.data, self.held_out or ()) for p in data)
        automatic = current_mesh().world.once(self.footprint.cache_tokens)
        self.cache_tokens = config.rollout.cache_tokens or automatic
        if not config.rollout.has_own_model:  # a producer sizes its own
            config.rollout.cache_tokens = self.cache_tokens
        room = self.info.max_length - config.rollout.max_new_tokens
        if tight := int((self.data.column("longest") > room).sum()):
            note(f"{tight} prompts leave less than rollout.max_new_tokens within max_length; their answers end there.")
        if config.rl.refill and config.epochs and training:
            note("Refilling draws further prompts, so epochs sets the number of steps, not of passes over the data.")
        if config.rollout.max_staleness and not config.rollout.lead:
            note("A round's own steps use up rollout.max_staleness, so producers and the trainer will take turns.")
        if config.rollout.engine == "dummy":
            note("The dummy engine writes random tokens, and every group is trained on. The run learns nothing.")
        check_samplers(config, self.info, self.hardware, self.longest)
        self._source: Source | None = None
        self._round: list[Batch] = []
        self._age = 0  # steps that the round has fed

    def _default_rule(self, parts: list[Part[Prompt]]) -> str:
        rule = default_rule(prompt.columns.get("answer") for part in parts for prompt in part.records)
        if rule is None:
            raise InputError("'reward' is missing, and the data has no answer column. Set reward=file.py:function.")
        note(f"No reward is set, so the rule {rule} is used, which suits the gold answers.")
        return rule

    @property
    def reader(self) -> Reader:
        config, info = self.config, self.info
        return PromptReader(
            self.template,
            info.max_length,
            config.rollout.max_prompt_tokens,
            info.vocabulary,
            transcripts=config.chat_template != "none",
            reward_arguments=self.reward.arguments(),
        )

    def usable(self, parts: list[Part[Prompt]]) -> list[Part[Prompt]]:
        if not self.config.reward:
            self.config.reward = [RewardPart(source=self._default_rule(parts))]
            self.reward.add(self.config.reward[0])
        return [with_readable_gold(part, self.reward) for part in super().usable(parts)]

    def sequences(self, record: Prompt) -> Group:
        return [TokenSequence.from_parts(record.ids, [])]

    def length(self, data: Dataset[Prompt]) -> int:
        return min(self.info.max_length, super().length(data) + self.config.rollout.max_new_tokens)

    @property
    def steps_per_epoch(self) -> int:
        return super().steps_per_epoch * self.config.rollout.passes

    def plan_other_models(self) -> int:
        return 0 if self.config.rollout.workers else self.reward.memory()

    def load(self, checkpoint: Path | None) -> None:
        config, self._steps_done = self.config, Checkpoint(checkpoint).step if checkpoint else 0
        if not config.rollout.has_own_model:
            self.reward.load()
        super().load(checkpoint)
        if config.rollout.has_own_model:
            columns = {name for data in (self.data, self.held_out or ()) for prompt in data for name in prompt.columns}
            sampling = config.model_copy(update={"data": [], "eval_data": None, "ptx": None, "objective": None})
            setup = Setup(sampling, self.longest, sorted(columns), self._trainer_state())
            self._source = OtherModels(self.model, setup, self.reward, self.trace)
        else:
            writer = Writer(self.model, self.template, self.cache_tokens, config.rollout.engine)
            self._source = OwnModel(Producer(writer, self.reward, self.trace, self._trainer_state()))
        if self.training:
            self._rounds = Rounds(config, self.data, self.order, self.total_steps, self._source)

    def _trainer_state(self) -> TrainerState:
        config = self.config
        if not self.training:
            return TrainerState()
        return TrainerState(
            max_steps=self.total_steps,
            steps_per_epoch=self.steps_per_epoch,
            train_batch_size=config.batch_size * config.rollout.group_size,
            logging_steps=config.log.every,
            eval_steps=config.eval.every,
            save_steps=config.checkpoint.every,
            metrics_file=Path(config.output, "metrics.jsonl"),
        )

    def prepare(self, batch: Batch, groups: list[list[Episode]]) -> None:
        """Fills `batch` with the sequences to train on, from one step's attempts."""
        raise NotImplementedError

    def passes(self, batch: Batch, step: int) -> list[Pass]:
        raise NotImplementedError

    def work(self, step: int) -> Work:
        in_hand, samples = len(self._round) * self.config.rollout.passes - self._age, []
        self._rounds.order_ahead(step, in_hand)
        if not in_hand:
            draws = self._rounds.take()
            self._round, self._age = self._batches(draws), 0
            samples = [attempt.record() for draw in draws for group in draw.groups for attempt in group]
        batch = self._round[self._age % len(self._round)]
        metrics = {"logprob_gap": 0.0, **batch.metrics, "staleness": batch.metrics.get("staleness", 0) + self._age}
        self._age, self._steps_done = self._age + 1, step
        return Work(self.passes(batch, step), metrics, samples)

    def _batches(self, draws: list[Draw]) -> list[Batch]:
        batches, kept = zip(*map(self._describe, draws), strict=True)
        if self.config.rl.statistics == "step":
            for batch, groups in zip(batches, kept, strict=True):
                self.prepare(batch, groups)
            return list(batches)
        whole = Batch([], {"staleness": max(own.metrics["staleness"] for own in batches)}, draws[0].temperature)
        self.prepare(
            whole, [[replace(a, share=index) for a in group] for index, own in enumerate(kept) for group in own]
        )
        for group in whole.groups:
            batches[int(group[0].attached.get("share", 0))].groups.append(group)
        return [replace(batch, metrics=whole.metrics | batch.metrics) for batch in batches]

    def _describe(self, draw: Draw) -> tuple[Batch, list[list[Episode]]]:
        """A batch without its sequences, and the groups to make them from. The metrics cover all that was
        sampled: among the groups that refilling keeps, reward says little."""
        sampled, refills = draw.groups, self.config.refills
        kept = [group for group in sampled if differs(group)][: draw.size] if refills else sampled
        metrics = {
            "tokens": sum(len(attempt.prompt.ids) + len(attempt.sample.ids) for group in kept for attempt in group),
            **attempt_metrics([attempt for group in sampled for attempt in group]),
            "flat_groups": sum(not differs(group) for group in sampled) / len(sampled),
            **({"sampled_groups": len(sampled), "kept_groups": len(kept)} if refills else {}),
            **({"temperature": draw.temperature} if self.config.rollout.final_temperature else {}),
            **({"resampled": draw.resampled} if draw.resampled else {}),
            "logprob_gap": draw.gap,
            "staleness": max(self._steps_done - group[0].version for group in sampled),
        }
        return Batch([], metrics, draw.temperature), kept

    def evaluate(self) -> Evaluation:
        config = self.config
        temperature = config.rollout.temperature if config.eval.temperature is None else config.eval.temperature
        settings = config.rollout.model_copy(update={"group_size": config.eval.samples, "temperature": temperature})
        assert self.held_out is not None and self._source
        prompts = [self.held_out[index] for index in self.held_out_indices()]
        groups = self._source.order(prompts, settings, (config.seed, EVALUATION, 0), self._steps_done)().groups
        attempts = [attempt for group in groups for attempt in group]
        scores, size = [attempt.score for attempt in attempts], config.eval.samples
        if all(score.total is None for score in scores):
            raise InputError(f"In the evaluation, {failure_report(attempts, advise=True)}")
        if any(score.total is None for score in scores):
            note(f"Warning: in the evaluation, where a failure counts as the worst score, {failure_report(attempts)}")
        rewards, correct = _in_groups(totals_or_worst(scores), size), self.reward.correct(scores, config.eval.passing)
        if correct is None and (size > 1 or len(config.reward or ()) > 1) and not self._steps_done:
            note("No reward says what is correct, so there is no pass@k. reward.correctness=true marks one that does.")
        metrics = {
            **attempt_metrics(attempts),
            **reward_interval(rewards),
            **(pass_rates(_in_groups(correct, size)) if correct else {}),
            **self.measure(groups),
        }
        places = (f"{self.held_out.source_of(index)}/{self.held_out[index].where}" for index in self.held_out_indices())
        means = {place: sum(own) / len(own) for place, own in zip(places, rewards, strict=True)}
        return Evaluation({**metrics, "records": len(groups)}, [attempt.record() for attempt in attempts], means)

    def measure(self, groups: list[list[Episode]]) -> dict[str, Any]:
        """The method's own metrics of an evaluation's samples."""
        return {}

    def state(self) -> dict[str, Any]:
        unfinished = self._age < len(self._round) * self.config.rollout.passes
        batches, age = ([batch.state() for batch in self._round], self._age) if unfinished else ([], 0)
        return {"round": batches, "age": age, **self._rounds.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self._round = [Batch.from_state(batch) for batch in state["round"]]
        self._age = state["age"]
        if self.stored.format1 and self.stored.format1.changed_rows:  # samples drawn ahead may be of other prompts
            for entry in state["ahead"]:
                entry.pop("groups", None)
        self._rounds.restore(state)

    def close(self) -> None:
        if self._source:
            self._source.close()
        self.reward.close()


def _in_groups(values: list[Any], size: int) -> list[list[Any]]:
    return [values[start : start + size] for start in range(0, len(values), size)]


def to_sequence(attempt: Episode) -> TokenSequence:
    """The sampled ids themselves: text is never tokenised again."""
    sample = attempt.sample
    if len(sample.ids) != len(sample.logprobs):
        raise RuntimeError(f"The sampler gave {len(sample.ids)} tokens and {len(sample.logprobs)} log-probs.")
    sequence = TokenSequence.from_parts(sample.prompt, sample.ids, attempt.score.total or 0.0)
    sequence.attached["sampler_logprobs"] = torch.tensor(sample.logprobs)
    if attempt.share:
        sequence.attached["share"] = torch.tensor(attempt.share)
    return sequence
