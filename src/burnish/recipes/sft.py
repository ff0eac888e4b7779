"""Supervised fine-tuning: cross-entropy on the assistant's turns."""

from burnish.data.dialogues import read_dialogue
from burnish.data.groups import Group
from burnish.data.readers import Row
from burnish.objectives.supervised import cross_entropy
from burnish.objectives.terms import Objective
from burnish.recipes.offline import OfflineRecipe


class Sft(OfflineRecipe):
    def convert(self, row: Row) -> Group:
        return read_dialogue(row.fields, self.template, self.limits)

    @property
    def objective(self) -> Objective:
        return cross_entropy
