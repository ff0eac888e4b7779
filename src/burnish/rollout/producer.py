"""Prompts to scored answers: the unit of work that an RL source asks for."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from burnish.config.sections import Rollout
from burnish.data.groups import Ids
from burnish.data.prompts import Prompt
from burnish.data.template import Template
from burnish.model.forward import Model
from burnish.observe.trace import Trace
from burnish.parallel.model import mesh_of
from burnish.rewards.base import Completion, Transcript
from burnish.rewards.figures import mean, score_metrics
from burnish.rewards.mixture import Reward, Score
from burnish.rewards.trainer_state import TrainerState
from burnish.sampling.builtin import TreeSampler
from burnish.sampling.dummy import DummySampler
from burnish.sampling.eager import EagerSampler
from burnish.sampling.samples import Sample, Sampler, SamplingParams

_SPENT = np.random.default_rng(0)  # a finished sample draws no more


@dataclass(frozen=True)
class Episode:
    prompt: Prompt
    sample: Sample
    text: str
    score: Score
    version: int = 0  # optimizer steps that the sampling policy had taken
    share: int = 0  # which of its round's steps it feeds

    def state(self) -> dict[str, Any]:
        """JSON values, without the prompt."""
        sample = {name: getattr(self.sample, name) for name in ("limit", "ids", "logprobs", "finished", "truncated")}
        return {"sample": sample, "text": self.text, "score": asdict(self.score), "version": self.version}

    @classmethod
    def from_state(cls, prompt: Prompt, state: dict[str, Any]) -> Self:
        sample = Sample(prompt.ids, random=_SPENT, **state["sample"])
        return cls(prompt, sample, state["text"], Score(**state["score"]), state["version"])

    def record(self) -> dict[str, Any]:
        """A line of samples.jsonl."""
        failure = {"error": self.score.error} if self.score.total is None else {}
        line = {
            "prompt": self.prompt.value,
            "completion": self.text,
            "answer": self.prompt.columns.get("answer"),
            "reward": self.score.total,
            "rewards": self.score.parts,
            **({} if self.score.cost is None else {"cost": self.score.cost}),
            "tokens": len(self.sample.ids),
            "truncated": self.sample.truncated,
            "version": self.version,
            **failure,
        }
        taken = {*line, "step", "cost", "error"}
        return line | {f"logged/{name}" if name in taken else name: own for name, own in self.score.extras.items()}


class Writer:
    """Draws answers from a model."""

    def __init__(self, model: Model, template: Template, cache_tokens: int, engine: str = "builtin") -> None:
        def build() -> Sampler:
            return (
                TreeSampler(model, model.backend, cache_tokens) if model.backend else EagerSampler(model, cache_tokens)
            )

        self._model, self._blueprint, self._template, self.mesh = model, model.info, template, mesh_of(model)
        self._sampler = DummySampler(model.info.vocabulary) if engine == "dummy" else model.gathered(build)

    @property
    def system_prompt(self) -> str | None:
        return self._template.system_prompt

    def write(
        self, prompts: Sequence[Ids], settings: Rollout, key: tuple[int, ...], first_place: int = 0
    ) -> list[tuple[Sample, str]]:
        """`group_size` answers to each prompt in turn. An answer's randomness comes from `key` and its place."""
        room = self._blueprint.max_length
        samples = [
            Sample(
                ids,
                min(settings.max_new_tokens, room - len(ids)),
                np.random.default_rng([*key, place, index]),
                number=place * settings.group_size + index,
            )
            for place, ids in enumerate(prompts, first_place)
            for index in range(settings.group_size)
        ]
        params = SamplingParams(settings, self._template.stop_ids, partial(self._template.decode, special=True))
        return [(sample, self._text(sample, params)) for sample in self._finish(samples, params)]

    def _finish(self, samples: list[Sample], params: SamplingParams) -> list[Sample]:
        def finish(own: Sequence[Sample]) -> list[Sample]:
            self._sampler(own, params)
            return list(own)

        return self._model.gathered(lambda: self.mesh.data.spread(samples, finish))

    def transcript(self, sample: Sample) -> Transcript:
        decode = self._template.decode
        whole = decode([*sample.prompt, *sample.ids], special=True)
        return Transcript(decode(sample.prompt), decode(sample.prompt, special=True), whole)

    def _text(self, sample: Sample, params: SamplingParams) -> str:
        """With the special tokens that carry meaning, such as <think>, and without those that only frame a text."""
        tokenizer = self._template.tokenizer
        framing = {*params.eos_ids, tokenizer.pad_token_id, tokenizer.bos_token_id, tokenizer.unk_token_id}
        text = params.decode([token for token in sample.ids if token not in framing])
        return text if sample.truncated or sample.ids[-1] in params.eos_ids else params.trim(text)


@dataclass(frozen=True)
class Producer:
    writer: Writer
    reward: Reward
    trace: Trace
    trainer_state: TrainerState = field(default_factory=TrainerState)

    def produce(
        self, prompts: Sequence[Prompt], settings: Rollout, key: tuple[int, ...], first_place: int = 0, version: int = 0
    ) -> list[list[Episode]]:
        """One group of attempts per prompt."""
        size = settings.group_size
        with self.trace.span("sample"):
            written = self.writer.write([prompt.ids for prompt in prompts], settings, key, first_place)
        asked = [(prompts[index // size], sample, text) for index, (sample, text) in enumerate(written)]
        with self.trace.span("score"):
            answers = [
                Completion(p.value, text, sample.ids, p.columns, p.opening, partial(self.writer.transcript, sample))
                for p, sample, text in asked
            ]
            leads = not first_place and not self.writer.mesh.world.rank
            state = replace(self.trainer_state, global_step=version, is_world_process_zero=leads)
            self.reward.tell(state, self.writer.system_prompt)
            scores = self.reward.score(answers, self.writer.mesh.world)
        attempts = [Episode(*parts, score, version) for parts, score in zip(asked, scores, strict=True)]
        return [attempts[start : start + size] for start in range(0, len(attempts), size)]


def attempt_metrics(attempts: Sequence[Episode]) -> dict[str, float | None]:
    return {
        **score_metrics([attempt.score for attempt in attempts]),
        "completion_tokens": sum(len(attempt.sample.ids) for attempt in attempts),
        "completion_length": mean(len(attempt.sample.ids) for attempt in attempts),
        "surprise": mean(-logprob for attempt in attempts for logprob in attempt.sample.logprobs),
        "truncated": mean(attempt.sample.truncated for attempt in attempts),
    }
