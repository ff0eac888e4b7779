"""DPO, RRHF and Stable Alignment: a policy learns from ranked answers."""

import gc
from collections.abc import Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from burnish.data.dataset import Dataset
from burnish.data.groups import Group
from burnish.engine.loading import load_model
from burnish.model.forward import Model
from burnish.model.info import ModelInfo, find_file, read_model_info
from burnish.objectives import preference
from burnish.objectives.terms import Objective, Outputs
from burnish.recipes.offline import OfflineRecipe


class Rrhf(OfflineRecipe):
    coupled = True

    @property
    def objective(self) -> Objective:
        return partial(preference.rrhf, settings=self.config.rrhf)


class StableAlignment(OfflineRecipe):
    coupled = True

    @property
    def objective(self) -> Objective:
        return partial(preference.stable_alignment, settings=self.config.stable_alignment)


class Dpo(OfflineRecipe):
    """The reference's log-probs are computed when a record is first met, and kept. Then the reference is let go."""

    coupled = True

    @property
    def objective(self) -> Objective:
        return partial(preference.dpo, settings=self.config.dpo)

    @property
    def needs_reference(self) -> bool:
        return self.config.dpo.variant in ("dpo", "ipo")

    def load(self, checkpoint: Path | None) -> None:
        start = self._starting_model() if self.needs_reference and not self.training else None
        super().load(checkpoint)
        if start:
            self.reference: Model | None = load_model(start, self.config, self.hardware, self.longest, frozen=True)
        else:
            self.reference = self.load_reference() if self.needs_reference else None
        self._known: dict[Dataset[Group], dict[int, list[float]]] = {self.data: {}, self.held_out or self.data: {}}
        self._needed = (len(self.data) if self.training else 0) + (len(self.held_out_indices()) if self.held_out else 0)

    def _starting_model(self) -> ModelInfo:
        """For `burnish eval`. It reads the evaluated model's token ids."""
        config = self.config
        has_tokenizer = find_file(config.model, "tokenizer_config.json")
        tokenizer = config.tokenizer or (config.model if has_tokenizer else None)
        return read_model_info(config.model_copy(update={"model": config.eval.against, "tokenizer": tokenizer}))

    def groups(self, data: Dataset[Group], indices: Sequence[int]) -> list[Group]:
        groups, known = super().groups(data, indices), self._known[data]
        if not self.needs_reference:
            return groups
        if new := {index: group for index, group in zip(indices, groups, strict=True) if index not in known}:
            assert self.reference
            with self.trace.span("reference"):
                results = self.reference.infer_groups(list(new.values()), Outputs(), self.micro_tokens)
                totals = iter(torch.stack([result.logprobs.sum() for result in results]).tolist())
            known |= {index: list(islice(totals, len(group))) for index, group in new.items()}
        if self.reference and sum(map(len, self._known.values())) >= self._needed:
            self.reference = None
            gc.collect()  # its layers refer to themselves
        for index, group in zip(indices, groups, strict=True):
            for sequence, total in zip(group, known[index], strict=True):
                sequence.attached["reference_logprob"] = torch.tensor(total)
        return groups

    def state(self) -> dict[str, Any]:
        # Computing them again in other batches would round differently.
        return {"reference_logprobs": list(self._known[self.data].items())}

    def restore(self, state: dict[str, Any]) -> None:
        if not self.stored.format1:  # whose rows may now read differently
            self._known[self.data] = dict(state["reference_logprobs"])
