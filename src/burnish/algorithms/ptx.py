"""The pretraining mix: a supervised loss beside an RL method's own."""

from dataclasses import dataclass

from burnish.data.dataset import Dataset
from burnish.data.groups import Group
from burnish.data.order import Order
from burnish.engine.model_engine import ModelEngine
from burnish.engine.passes import Loss, Metrics
from burnish.objectives.supervised import cross_entropy
from burnish.objectives.terms import Term, TokenResults


@dataclass(frozen=True)
class PretrainingMix:
    """Its position in the data follows from the step, so it has no state to save."""

    data: Dataset[Group]
    order: Order
    weight: float

    def backward(self, policy: ModelEngine, step: int, share: float) -> Metrics:
        groups = [self.data[index] for index in self.order.batch(step - 1)]
        return policy.forward_backward([group for group in groups if group[0].num_trained], Loss(self._terms), share)

    def _terms(self, results: list[TokenResults]) -> dict[str, Term]:
        return {"ptx_loss": cross_entropy(results)["loss"]._replace(weight=self.weight)}
