"""Supervised fine-tuning: cross-entropy on the assistant's turns."""

from burnish.objectives.supervised import cross_entropy
from burnish.objectives.terms import Objective
from burnish.recipes.offline import OfflineRecipe


class Sft(OfflineRecipe):
    @property
    def objective(self) -> Objective:
        return cross_entropy
