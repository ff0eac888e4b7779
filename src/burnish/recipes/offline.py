"""The source of the offline methods: batches of a dataset's groups."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from burnish.data.dataset import Dataset
from burnish.data.dialogues import DialogueReader
from burnish.data.groups import Group
from burnish.data.rankings import RankingReader
from burnish.data.records import Limits, Reader
from burnish.engine.passes import MetricAccumulator, Pass, run_pass
from burnish.objectives.terms import Objective, Outputs
from burnish.recipes.base import Recipe
from burnish.training.method import Evaluation, Work

_EVALUATION_BATCH = 256  # groups in memory at once


class OfflineRecipe(Recipe[Group]):
    coupled = False  # whether the objective needs whole groups

    @property
    def reader(self) -> Reader | None:
        config, method = self.config, self.config.method
        automatic = "cut" if method == "sft" else "drop"  # the end of an answer may be what ranks it
        overlong = automatic if config.overlong == "auto" else config.overlong
        limits = Limits(self.info.max_length, overlong, self.info.vocabulary)
        match method:
            case "sft":
                return DialogueReader(self.template, limits, transcripts=config.chat_template != "none")
            case "reward":
                return RankingReader(self.template, limits, whole_text=True, cost=config.reward_model.kind == "cost")
            case "dpo" | "rrhf" | "stable_alignment":
                candidates = getattr(config, method).candidates
                return RankingReader(self.template, limits, candidates=candidates, keep_ties=method != "dpo")
        return None

    @property
    def objective(self) -> Objective:
        raise NotImplementedError

    @property
    def outputs(self) -> Outputs:
        return Outputs()

    def sequences(self, record: Group) -> Group:
        return record

    def groups(self, data: Dataset[Group], indices: Sequence[int]) -> list[Group]:
        """Copies, so that what a step attaches does not stay in the dataset."""
        return [
            [replace(s, source=data.source_of(index), attached=dict(s.attached)) for s in group]
            for index, group in ((index, data[index]) for index in indices)
            if group[0].num_trained  # a piece of a corpus may lie wholly between labels
        ]

    def _pass(self, groups: list[Group]) -> Pass:
        if self.custom_objective:
            return Pass(
                self.model, self.custom_objective, replace(self.outputs, entropy=self.outputs.logprobs), groups, True
            )
        return Pass(self.model, self.objective, self.outputs, groups, self.coupled)

    def work(self, step: int) -> Work:
        groups = self.groups(self.data, self.order.batch(self.config.start_step + step - 1))
        return Work([self._pass(groups)], {"tokens": sum(len(sequence.ids) for group in groups for sequence in group)})

    @torch.no_grad()
    def evaluate(self) -> Evaluation:
        assert self.held_out is not None
        indices, tally = self.held_out_indices(), MetricAccumulator()
        for start in range(0, len(indices), _EVALUATION_BATCH):
            groups = self.groups(self.held_out, indices[start : start + _EVALUATION_BATCH])
            run_pass(self._pass(groups), self.micro_tokens, tally)
        return Evaluation({**tally.metrics(), "records": len(indices)})
