"""A reward model's scores, as its training pass found them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from burnish.data.groups import Group
from burnish.engine.passes import Loss
from burnish.objectives.terms import Term, TokenResults
from burnish.parallel.mesh import current_mesh


class LastScores:
    """`self.loss` notes each sequence's last score, on whichever rank computes it."""

    def __init__(self, groups: Sequence[Group], loss: Loss) -> None:
        places, self._scores = {sequence: place for place, sequence in enumerate(chain(*groups))}, dict[int, Tensor]()

        def noting(results: list[TokenResults]) -> dict[str, Term]:
            self._scores.update((places[result.sequence], result.scores[-1].detach()) for result in results)
            return loss.objective(results)

        self.loss = replace(loss, objective=noting)

    def collect(self) -> Tensor:
        """All of them, in the sequences' order."""
        values = torch.stack(list(self._scores.values())).tolist() if self._scores else []
        ranks = current_mesh().world.gather(dict(zip(self._scores, values, strict=True)))
        scores = {place: score for of_rank in ranks for place, score in of_rank.items()}
        return torch.tensor([scores[place] for place in sorted(scores)])
