"""Distillation: the student's distribution should be the teacher's. docs/distillation.md has the formulas."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby, islice

import torch

from burnish.algorithms.interface import Batch, Run, Setup
from burnish.algorithms.models import shared_vocabulary
from burnish.data.groups import Group, TokenSequence
from burnish.engine.passes import Loss, Metrics
from burnish.engine.teacher import Teacher
from burnish.errors import InputError
from burnish.model.info import find_file, model_folder
from burnish.model.spec import ModelSpec
from burnish.objectives.policy import logprob_gap
from burnish.objectives.terms import Outputs, Term, TokenResults, with_terms
from burnish.rollout.episodes import Groups

_EVALUATION_GROUPS = 64  # whose teacher's states are held at once


def distill(results: list[TokenResults]) -> dict[str, Term]:
    divergences = [result.divergence for result in results if result.divergence is not None]
    return {"divergence": Term(torch.cat(divergences).sum(), "token", 1.0)}


class Distill:
    @staticmethod
    def models(setup: Setup) -> dict[str, ModelSpec]:
        config, path = setup.config, setup.config.teacher
        if not path:
            raise InputError("'teacher' is missing: method distill needs a model to learn from. Add teacher=MODEL.")
        has_tokenizer = find_file(model_folder(path, "teacher"), "tokenizer_config.json")
        teacher = ModelSpec(
            path,
            key="teacher",
            tokenizer=None if has_tokenizer else config.tokenizer,
            trainable=False,
            quantize=config.quantize,
            eager=config.runtime.eager,
            trust_remote_code=config.trust_remote_code,
        )
        return {"teacher": teacher}

    def __init__(self, run: Run) -> None:
        self._run, self.policy, teacher = run, run.engines["policy"], run.engines["teacher"]
        vocabulary = shared_vocabulary(self.policy.info, teacher.info)
        self.teacher = Teacher(teacher, self.policy.model, vocabulary, run.config.distill.beta)
        # Otherwise the divergence gives the log-probs too.
        self._needs_logprobs = bool(run.custom_objective) or vocabulary < self.policy.info.vocabulary
        self._has_just_sampled = False

    def prepare(self, groups: Groups, temperature: float, step: int) -> Batch:
        self._has_just_sampled = True
        kept = ([episode.sequence for episode in group if episode.is_scored] for group in groups)
        return Batch([group for group in kept if group], temperature=temperature)

    def backward(self, batch: Batch, step: int) -> Metrics:
        config, loss = self._run.config, self._loss(self.teacher.read(batch.groups), batch.temperature)
        is_fresh, self._has_just_sampled = self._has_just_sampled, False
        if "logprob_gap" not in batch.metrics or batch.metrics["staleness"]:  # nothing was sampled, or a worker checked
            return self.policy.forward_backward(batch.groups, loss)
        is_as_sampled = loss.outputs.temperature == batch.temperature and not (config.lora and config.lora.dropout)
        if is_fresh and is_as_sampled and self._run.trusts_samples:
            loss = _with_gap(loss)
        return {"logprob_gap": None} | self.policy.forward_backward(batch.groups, loss)

    def evaluate(self, batches: Iterable[Batch]) -> Metrics:
        first, states = next(batches := iter(batches)), dict[TokenSequence, torch.Tensor]()

        def in_turn() -> Iterator[list[Group]]:
            for batch in chain([first], batches):
                for _, of_source in groupby(batch.groups, lambda group: group[0].source):
                    while groups := list(islice(of_source, _EVALUATION_GROUPS)):
                        states.clear()
                        states.update(self.teacher.read(groups))
                        yield groups

        return self.policy.evaluate(in_turn(), self._loss(states, first.temperature or 1.0))

    def _loss(self, states: dict[TokenSequence, torch.Tensor], sampled_at: float) -> Loss:
        temperature = self._run.config.distill.temperature or sampled_at
        outputs = Outputs(logprobs=self._needs_logprobs, temperature=temperature, teacher=self.teacher.target(states))
        return self._run.chosen(Loss(distill, outputs))


def _with_gap(loss: Loss) -> Loss:
    def objective(results: list[TokenResults]) -> dict[str, Term]:
        sampled = [result for result in results if "sampler_logprobs" in result.sequence.attached]
        return with_terms(loss.objective(results), {"logprob_gap": logprob_gap(sampled)} if sampled else {})

    return replace(loss, objective=objective)
