"""The pretraining mix: a supervised loss beside an RL method's own."""

from burnish.config.online import Ptx
from burnish.config.schema import Config
from burnish.config.sources import DataSource
from burnish.data.corpus import load_corpus
from burnish.data.dataset import Dataset, Part, load_part
from burnish.data.dialogues import DialogueReader
from burnish.data.groups import Group
from burnish.data.readers import is_text
from burnish.data.records import Limits
from burnish.data.sources import local_files
from burnish.data.template import Template
from burnish.engine.passes import Pass
from burnish.model.forward import Model
from burnish.model.info import PRETRAINING_LENGTH, ModelInfo
from burnish.objectives.supervised import cross_entropy
from burnish.objectives.terms import Outputs, Term, TokenResults


class PretrainingMix:
    """Its position in the data follows from the step, so it has no state to save."""

    def __init__(self, settings: Ptx, config: Config, info: ModelInfo, template: Template) -> None:
        # The run's `columns` describe its prompts, not this data.
        own = {"batch_size": settings.batch_size or config.batch_size, "drop_last": False, "columns": {}}
        self._config, self._weight = config.model_copy(update=own), settings.weight
        parts = [self._read(source, info, template).in_proportion(config.seed) for source in settings.data]
        self.data = Dataset(parts)
        self.longest = int(self.data.column("longest").max())
        self._order = self.data.order(self._config)

    def _read(self, source: DataSource, info: ModelInfo, template: Template) -> Part[Group]:
        config, limits = self._config, Limits(info.max_length, "cut", info.vocabulary)
        if any(is_text(file) for file in local_files(source, "train", text=True) or ()):
            length = min(limits.max_length, config.max_length or PRETRAINING_LENGTH)
            return load_corpus(source, config, template, "train", length, limits.vocabulary)
        reader = DialogueReader(template, limits, transcripts=config.chat_template != "none")
        return load_part(source, config, reader, template, "train")

    def work(self, model: Model, step: int) -> Pass:
        groups = [self.data[index] for index in self._order.batch(step - 1)]
        return Pass(model, self._terms, Outputs(), [group for group in groups if group[0].num_trained])

    def _terms(self, results: list[TokenResults]) -> dict[str, Term]:
        return {"ptx_loss": cross_entropy(results)["loss"]._replace(weight=self._weight)}
