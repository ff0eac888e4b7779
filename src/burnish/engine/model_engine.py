"""One model behind a few calls. Every rank makes the same calls with the same groups, and gets the same results."""

import copy
import gc
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

import torch

from burnish.config.layout import Parallel
from burnish.config.sections import Optim
from burnish.data.groups import Group
from burnish.engine.loading import load_model
from burnish.engine.optimizer import LossScaler, Optimizer
from burnish.engine.passes import Loss, MetricAccumulator, Metrics, run_pass
from burnish.model.forward import Model
from burnish.model.hardware import Hardware
from burnish.model.info import ModelInfo
from burnish.model.out_of_memory import MicroBatchTooLarge
from burnish.objectives.terms import Outputs, TokenResults
from burnish.observe.terminal import logger
from burnish.observe.trace import Trace
from burnish.parallel.saving import save_model

T = TypeVar("T")

_LOGPROBS = Outputs()


@dataclass(eq=False)
class ModelEngine:
    info: ModelInfo
    hardware: Hardware
    longest: int  # the most tokens that a sequence may have
    micro_tokens: int
    layout: Parallel = field(default_factory=Parallel)
    trace: Trace = field(default_factory=Trace)
    model: Model = field(init=False)
    scaler: LossScaler | None = field(default=None, init=False)  # under fp16, for all of the model's optimizers
    _optimizers: list[Optimizer] = field(default_factory=list, init=False)
    _most_tokens: int = field(default=sys.maxsize, init=False)  # of a micro-batch, once memory has run out

    def load(self, folder: Path | None = None) -> Self:
        """The starting weights, or those that `save` wrote to `folder`."""
        self._random_start, self._optimizers = torch.get_rng_state(), []
        self.model = load_model(self.info, self.hardware, self.longest, self.layout, folder)
        return self

    def save(self, folder: Path) -> None:
        save_model(self.model, folder)

    def reference(self) -> Self:
        """The model as it started, frozen. Under LoRA it shares this one's weights."""
        reference = replace(self, info=replace(self.info, spec=self.info.spec.frozen(is_reference=True)))
        if self.model.adapter:
            reference.model = replace(self.model, stand_ins=self.model.starting_adapter)
            return reference
        if self.info.from_scratch:  # the same random weights
            torch.set_rng_state(self._random_start)
        return reference.load()

    def forward(self, groups: Sequence[Group], outputs: Outputs = _LOGPROBS) -> list[TokenResults]:
        """Without gradients, for each sequence in turn."""
        with self.trace.span("infer"):
            groups = [group for group in groups if group]
            return self._fitted(lambda: self.model.infer_groups(groups, outputs, self._budget))

    def forward_backward(self, groups: Sequence[Group], loss: Loss, weight: float = 1.0) -> Metrics:
        """Accumulates gradients. One call takes the whole step, because it counts the divisors."""

        def run() -> MetricAccumulator:
            for optimizer in self._optimizers:
                optimizer.before_pass()
            scale = self.scaler.value if self.scaler else 1.0
            return run_pass(self.model, groups, loss, self._budget, scale=scale * weight)

        with self.trace.span("train"):
            totals = self.together(run)
        metrics = totals.metrics()
        return metrics | {"loss": weight * metrics["loss"], "computed_tokens": totals.computed_tokens}

    def together(self, passes: Callable[[], T]) -> T:
        """Runs all of a step's backward passes. If memory runs out they start again, from zero gradients."""
        follows_a_pass = any(optimizer.has_gradients for optimizer in self._optimizers)  # only a caller can repeat it
        return self._fitted(passes, self._optimizers, may_repeat=not follows_a_pass)

    @property
    def _budget(self) -> int:
        return min(self.micro_tokens, self._most_tokens)

    def _fitted(self, compute: Callable[[], T], cleared: Sequence[Optimizer] = (), *, may_repeat: bool = True) -> T:
        while True:
            tried = self._budget
            try:
                return compute()
            except MicroBatchTooLarge as error:
                if error.sequences > 1:
                    self._most_tokens = min(self._most_tokens, max(1, error.tokens // 2))
                if self._budget == tried or not may_repeat:
                    raise
            logger.info(f"Memory ran out, so {self.info.spec.key} goes on with micro_tokens={self._budget}.")
            gc.collect()  # the failed pass's activations may be in cycles with its traceback
            for optimizer in cleared:
                optimizer.clear()

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Sequence[Group]], loss: Loss) -> Metrics:
        """The loss and its metrics over all the batches together, and over each source's. A batch has one source."""
        by_source = defaultdict[str, MetricAccumulator](MetricAccumulator)

        def add(groups: Sequence[Group], source: str) -> None:
            by_source[source] = run_pass(self.model, groups, loss, self._budget, copy.deepcopy(by_source[source]))

        for groups in filter(None, batches):
            self._fitted(partial(add, groups, groups[0][0].source))
        totals, named = MetricAccumulator(), Metrics()
        for source, part in by_source.items():
            totals.counts.update(part.counts)
            totals.computed_counts.update(part.computed_counts)
            totals.merge(part.terms)
            own = {name: value for name, value in part.metrics().items() if not name.endswith(f"/{source}")}
            named |= {f"{source}/{name}": value for name, value in own.items() if source}
        return named | totals.metrics()

    def optimizer(self, settings: Optim, parameters: torch.nn.Module | None = None, prefix: str = "") -> Optimizer:
        """Of the model's trained weights, or of `parameters` such as its value head."""
        if self.hardware.dtype == torch.float16 and not self.scaler:
            self.scaler = LossScaler(settings.loss_scale, settings.loss_scale.initial)
        weights = dict(parameters.named_parameters()) if parameters else self.model.trainable()
        self._optimizers.append(Optimizer(self.model, settings, weights, self.layout, prefix, self.scaler))
        return self._optimizers[-1]

    def add_value_head(self, width: int) -> torch.nn.Module:
        """Outside the network, so that the saved model stays a plain one. It starts at zero."""
        inputs = self.model.network.get_output_embeddings().in_features
        head = self.model.value_head = torch.nn.Linear(inputs, width, device=self.hardware.device)
        for weight in head.parameters():
            torch.nn.init.zeros_(weight)
        return head


def summed(first: Metrics, *others: Metrics) -> Metrics:
    """Of several calls of `forward_backward` in one step. The counts of tokens are the first's."""
    merged = {name: value for metrics in (first, *others) for name, value in metrics.items()}
    loss = sum(metrics["loss"] for metrics in (first, *others))
    loads = {name: value for name, value in first.items() if name.startswith("expert_load")}
    return merged | loads | {"loss": loss, "computed_tokens": first["computed_tokens"]}
