"""A model's token results: on a prefix tree, or by the model's own forward, one sequence at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.data.groups import TokenSequence
from burnish.data.tree import Tree, pack, tree_size
from burnish.model.attention import Attention
from burnish.model.blueprint import Blueprint
from burnish.model.hardware import Hardware
from burnish.model.output_layer import OutputLayer
from burnish.objectives.terms import TokenResults, Wants

Backend = Callable[[Tree, torch.device], Attention]


@dataclass(eq=False)
class Model:
    network: Any  # a stock Transformers model
    blueprint: Blueprint
    hardware: Hardware
    backend: Backend | None = None  # None takes the plain path

    @property
    def output_layer(self) -> OutputLayer:
        return OutputLayer.of(self.network, self.hardware.dtype)

    @property
    def has_balancing_loss(self) -> bool:
        config = self.blueprint.text_config
        return bool(getattr(config, "output_router_logits", False) and getattr(config, "router_aux_loss_coef", 0))

    def trainable(self) -> dict[str, torch.nn.Parameter]:
        return {name: weight for name, weight in self.network.named_parameters() if weight.requires_grad}

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64).to(self.hardware.device)

    def hidden_states(self, ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """One row of tokens through the backbone. `attention` decides who sees whom."""
        inputs = {"input_ids": ids[None], "position_ids": positions[None], "burnish_attention": attention}
        with self.hardware.autocast():
            return self.network.base_model(**inputs, use_cache=False, return_dict=True).last_hidden_state[0]

    def run(self, sequences: Sequence[TokenSequence], wants: Wants) -> list[TokenResults]:
        if self.backend is None:
            return [self._run_plain(sequence, wants) for sequence in sequences]
        tree = Tree.build([sequence.context for sequence in sequences])
        attention = self.backend(tree, self.hardware.device)
        hidden = self.hidden_states(self.tensor(tree.ids), self.tensor(tree.positions), attention)

        # A target is predicted at its parent. Sequences that share both share the result.
        parents = [path[s.trained[1 : len(path) + 1]] for path, s in zip(tree.paths, sequences, strict=True)]
        targets = [sequence.ids[sequence.trained] for sequence in sequences]
        pairs, inverse = np.unique(np.concatenate(parents) << 32 | np.concatenate(targets), return_inverse=True)
        rows = hidden.index_select(0, self.tensor(pairs >> 32))
        outputs = self.output_layer.logprobs(rows, self.tensor(pairs & 0xFFFFFFFF), wants.temperature, wants.entropy)
        spread, counts = self.tensor(inverse), list(map(len, targets))
        logprobs, entropy = (o.index_select(0, spread).split(counts) if len(o) else [o] * len(counts) for o in outputs)
        return [TokenResults(*parts) for parts in zip(sequences, logprobs, entropy, strict=True)]

    def _run_plain(self, sequence: TokenSequence, wants: Wants) -> TokenResults:
        with self.hardware.autocast():
            output = self.network(input_ids=self.tensor(sequence.ids)[None], use_cache=False, return_dict=True)
        logits = output.logits[0, self.tensor(np.flatnonzero(sequence.trained) - 1)]
        logprobs = (logits.float() / wants.temperature).log_softmax(-1)
        picked = logprobs.gather(1, self.tensor(sequence.ids[sequence.trained])[:, None])[:, 0]
        balance = getattr(output, "aux_loss", None)
        if balance is not None:
            balance = balance * self.blueprint.text_config.router_aux_loss_coef
        entropy = -(logprobs.exp() * logprobs).sum(-1) if wants.entropy else picked[:0]
        return TokenResults(sequence, picked, entropy, balance)

    def cost(self, sequences: Sequence[TokenSequence]) -> int:
        """How many tokens `run` computes."""
        if self.backend is None:
            return sum(len(sequence.ids) for sequence in sequences)
        return tree_size([sequence.context for sequence in sequences])

    def split(self, units: Sequence[Sequence[TokenSequence]], budget: int) -> list[list[int]]:
        """Indices of units, as micro-batches of at most `budget` tokens. A larger unit is alone."""
        if self.backend is None:
            return [[index] for index in range(len(units))]
        return pack([[sequence.context for sequence in unit] for unit in units], budget)

    @torch.no_grad()
    def infer(self, sequences: Sequence[TokenSequence], wants: Wants, budget: int) -> list[TokenResults]:
        """`run` in micro-batches and without gradients, in the order given."""
        results: dict[int, TokenResults] = {}
        for part in self.split([[sequence] for sequence in sequences], budget):
            results.update(zip(part, self.run([sequences[index] for index in part], wants), strict=True))
        return [results[index] for index in range(len(sequences))]
