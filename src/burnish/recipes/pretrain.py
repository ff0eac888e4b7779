"""Pretraining: cross-entropy on every token of a corpus."""

from burnish.config.sources import DataSource
from burnish.data.corpus import Corpus, load_corpus
from burnish.data.dataset import Dataset, Part
from burnish.data.groups import Group
from burnish.objectives.supervised import cross_entropy
from burnish.objectives.terms import Objective
from burnish.recipes.offline import OfflineRecipe


class Pretrain(OfflineRecipe):
    _longest_piece = 0

    def read(self, source: DataSource, split: str) -> Part[Group]:
        part = load_corpus(source, self.config, self.template, split, self.limits.max_length, self.limits.vocabulary)
        assert isinstance(part.records, Corpus)
        self._longest_piece = max(self._longest_piece, part.records.longest)
        return part

    def length(self, data: Dataset[Group]) -> int:
        return self._longest_piece  # known without reading the corpus

    @property
    def objective(self) -> Objective:
        return cross_entropy
