"""Reward models as scorers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch

from burnish.config.parts import Prompting, Runtime
from burnish.data.errors import RowError
from burnish.data.groups import TokenSequence
from burnish.data.layouts import conversation_of
from burnish.data.template import Template
from burnish.engine.loading import load_model
from burnish.model.forward import Model
from burnish.model.hardware import choose_hardware
from burnish.model.info import model_folder, read_model_info
from burnish.model.memory import frozen_bytes
from burnish.model.score_card import ScoreCard
from burnish.model.spec import ModelSpec
from burnish.objectives.terms import Outputs
from burnish.parallel.model import mesh_of
from burnish.rewards.base import Completion, Scorer, Verdict

_MICRO_TOKENS = 4096


class ModelScorer(Scorer):
    """Renders each conversation with the reward model's own template and tokenizer."""

    def __init__(self, path: str, runtime: Runtime, *, normalize: bool | None = None) -> None:
        card = ScoreCard.read(model_folder(path))
        self.card, self.kind = card or ScoreCard(), card.kind if card else None  # only a card tells the kind
        if normalize is not None:
            self.card.normalizer.applies = normalize
        spec = ModelSpec(path, heads=self.card.heads, eager=runtime.eager, trust_remote_code=runtime.trust_remote_code)
        spec = replace(spec.frozen(), quantize=runtime.quantize)
        self.path, self.info, self._layout = path, read_model_info(spec), runtime.layout
        prompting = Prompting(path, self.card.chat_template, self.card.system_prompt, self.card.template_kwargs)
        self._template = Template(self.info.tokenizer, prompting, self.info.eos_ids)
        self._hardware = choose_hardware(runtime.device, runtime.precision)

    @cached_property
    def model(self) -> Model:
        return load_model(self.info, self._hardware, self.info.max_length, self._layout)

    def spans_ranks(self) -> bool:
        return mesh_of(self.model).running

    def memory(self) -> int:
        return frozen_bytes(self.info, self._hardware, self._layout)

    def load(self) -> None:
        _ = self.model

    def score(self, completions: Sequence[Completion]) -> list[Verdict]:
        verdicts: dict[int, Verdict] = {}
        sequences: dict[int, TokenSequence] = {}
        for index, completion in enumerate(completions):
            try:
                sequences[index] = self._sequence(completion)
            except RowError as error:
                verdicts[index] = Verdict(error=str(error))
        outputs = Outputs(logprobs=False, scores=True, last_score_only=True)
        results = self.model.infer(list(sequences.values()), outputs, _MICRO_TOKENS)
        ends = torch.stack([result.scores[-1] for result in results]).tolist() if results else []
        for index, end in zip(sequences, ends, strict=True):
            verdicts[index] = Verdict(self.card.normalizer.apply(end, center=self.card.kind != "cost"))
        return [verdicts[index] for index in range(len(completions))]

    def _sequence(self, completion: Completion) -> TokenSequence:
        if completion.verbatim:
            sequence = TokenSequence.from_parts([], self._template.encode(completion.verbatim))
        elif completion.prompt:
            prompt = conversation_of(completion.prompt, completion.columns)
            sequence = self._template.closed_sequence(prompt, completion.turns)
        else:
            sequence = self._template.raw_sequence(completion.text)
        if len(sequence.ids) > self.info.max_length:  # a cut text would get a score that is not its own
            raise RowError(f"{len(sequence.ids)} tokens are more than the reward model's {self.info.max_length}")
        return sequence
