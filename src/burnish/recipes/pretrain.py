"""Pretraining: cross-entropy on every token of a corpus."""

from burnish.config.sources import DataSource
from burnish.data.corpus import load_corpus
from burnish.data.dataset import Part
from burnish.data.groups import Group
from burnish.objectives.supervised import cross_entropy
from burnish.objectives.terms import Objective
from burnish.recipes.offline import OfflineRecipe


class Pretrain(OfflineRecipe):
    def read(self, source: DataSource, split: str) -> Part[Group]:
        info = self.info
        return load_corpus(source, self.config, self.template, split, info.max_length, info.vocabulary)

    @property
    def objective(self) -> Objective:
        return cross_entropy
