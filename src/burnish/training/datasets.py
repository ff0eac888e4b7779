"""A job's data: read, checked and split, with a fingerprint by which a resumed run knows it."""

import hashlib
import pickle
from collections import Counter
from functools import partial
from itertools import groupby
from typing import Any

from burnish.config.rewards import RewardPart
from burnish.config.schema import Config
from burnish.config.sources import DataSource
from burnish.data.corpus import load_corpus
from burnish.data.dataset import Dataset, Part, column_settings, load_part, report_drops
from burnish.data.dialogues import DialogueReader
from burnish.data.format1 import read_as_format1
from burnish.data.groups import Group, prompt_key
from burnish.data.held_out import choose_held_out, hold_out, report_overlap
from burnish.data.prompts import Prompt, sequences_of
from burnish.data.readers import is_text
from burnish.data.records import Limits, Reader
from burnish.data.sources import local_files, source_name
from burnish.data.template import Template
from burnish.errors import InputError
from burnish.model.info import PRETRAINING_LENGTH
from burnish.observe.terminal import logger, muted
from burnish.parallel.mesh import alone
from burnish.rewards.mixture import Reward
from burnish.rewards.rules import default_rule
from burnish.store.checkpoints import Checkpoint
from burnish.training.stored_data import StoredData

_MOST_DROPPED = 0.2  # of a source. More means that the rule or the column is the wrong one


class Datasets:
    """Under `burnish eval`, `train` and `held_out` are both the rows to evaluate."""

    def __init__(
        self,
        config: Config,
        template: Template,
        limits: Limits,
        reader: Reader | None,
        reward: Reward | None,
        training: bool,
        *,
        needs_rule: bool = True,
    ) -> None:
        """Without `needs_rule`, a run that sets no reward gets none from its gold answers."""
        self._config, self._template, self._limits = config, template, limits
        self._reader, self._reward, self._needs_rule = reader, reward, needs_rule
        self.ptx = Dataset(list(map(self._read_ptx, config.ptx.data))) if config.ptx and training else None
        seed, split = config.seed, config.eval.split
        whole = [self._read(source, "train" if training or split else "test") for source in config.data]
        as_format1 = partial(read_as_format1, whole, config.columns, reader, split, seed)
        self.stored = StoredData(config, whole, as_format1, training=training)
        parts = self._usable(whole)
        evaluated = self._usable([self._read(source, "test") for source in config.eval_data or () if training])
        held_out = [part.in_proportion(seed) for part in evaluated]
        if split:
            parts, held_out = hold_out(parts, self.stored.held_out(parts) or choose_held_out(parts, split))
        self.train: Dataset[Any] = Dataset([part.in_proportion(seed) for part in parts])
        self.held_out: Dataset[Any] | None = Dataset(held_out) if held_out else None
        if not training:
            self.train = self.held_out = self.held_out or self.train
        elif evaluated and self.held_out:
            report_overlap(self.train, self.held_out)
        if self.held_out:
            self.held_out.is_evaluated = True
        if len(held_out) > 1 or (not training and len(parts) > 1):
            self._note_missed_sets()

    def _note_missed_sets(self) -> None:
        assert self.held_out
        if missed := sorted(set(self.held_out.names) - self.evaluated_sets().keys()):
            logger.info(f"No row of {', '.join(missed)} is evaluated. Raise eval.limit or eval.split.")

    def _read(self, source: DataSource, split: str) -> Part[Any]:
        columns, limits = column_settings(source, self._config.columns), self._limits
        if self._reader is None:
            return load_corpus(source, columns, self._template, split, limits.max_length, limits.vocabulary)
        return load_part(source, columns, self._reader, self._template, split)

    def _read_ptx(self, source: DataSource) -> Part[Group]:
        config, template, limits = self._config, self._template, self._limits
        columns = column_settings(source, {})  # the run's own describe its prompts
        if any(map(is_text, local_files(source, "train", text=True) or ())):
            length = min(limits.max_length, config.max_length or PRETRAINING_LENGTH)
            part = load_corpus(source, columns, template, "train", length, limits.vocabulary)
        else:
            cutting = Limits(limits.max_length, "cut", limits.vocabulary)
            reader = DialogueReader(template, cutting, transcripts=config.reads_transcripts)
            part = load_part(source, columns, reader, template, "train")
        return part.in_proportion(config.seed)

    def _usable(self, parts: list[Part[Any]]) -> list[Part[Any]]:
        if self._reward and not self._reward.parts and self._needs_rule:
            self._reward.add(RewardPart(source=_default_rule(parts)))
        parts = [part.without_repeats(_prompt_key) if part.source.unique else part for part in parts]
        return [_with_readable_gold(part, self._reward) for part in parts] if self._reward else parts

    @property
    def fingerprint(self) -> str:
        return self._with_template(self.train.fingerprint) + (self.ptx.fingerprint if self.ptx else "")

    def _with_template(self, rows: str) -> str:
        return hashlib.sha256(f"{rows}{self._template.source}".encode()).hexdigest()

    def were_trained_on(self, checkpoint: Checkpoint) -> bool:
        stored, then = checkpoint.manifest["data"], self.stored.format1
        if then and checkpoint.manifest["format"] == 1:
            return self.stored.upgrade(checkpoint, is_recognised=stored == self._with_template(then.fingerprint))
        columns = checkpoint.manifest.get("columns", self._config.columns)
        if columns == self._config.columns:
            return stored == self.fingerprint
        try:
            with muted(), alone():
                config = self._config.updated({"columns": columns})
                settings = self._template, self._limits, self._reader, self._reward
                earlier = Datasets(config, *settings, training=True, needs_rule=self._needs_rule)
        except InputError:
            return False
        # Other columns do no harm where they give the same records.
        if earlier.fingerprint != stored or len(earlier.train) != len(self.train):
            return False
        return all(pickle.dumps(old) == pickle.dumps(new) for old, new in zip(earlier.train, self.train, strict=True))

    def evaluated_ids(self) -> list[int]:
        """With a limit, evenly spread, so that every source has its share."""
        size = len(self.held_out or ())
        count = min(size, self._config.eval.limit or size)
        return [index * size // count for index in range(count)]

    def evaluated_sets(self) -> dict[str, list[int]]:
        """Those ids by the name of their source, which is empty for a lone one that was given none."""
        assert self.held_out
        return {name: list(ids) for name, ids in groupby(self.evaluated_ids(), self.held_out.source_of)}


def _prompt_key(record: Any) -> bytes:
    return prompt_key(sequences_of(record))


def _default_rule(parts: list[Part[Any]]) -> str:
    rule = default_rule(prompt.columns.get("answer") for part in parts for prompt in part.records)
    if rule is None:
        raise InputError("'reward' is missing, and the data has no answer column. Set reward=file.py:function.")
    logger.info(f"No reward is set, so the rule {rule} is used, which suits the gold answers.")
    return rule


def _with_readable_gold(part: Part[Prompt], reward: Reward) -> Part[Prompt]:
    """Drops the rows whose gold answer the reward cannot read whole."""
    dropped, reasons, first = [], Counter[str](), dict[str, str]()
    for index, prompt in enumerate(part.records):
        if isinstance(prompt, Prompt) and (reason := reward.unreadable_gold(prompt.columns)):
            dropped.append(index)
            reasons[reason] += 1
            first.setdefault(reason, f"{prompt.where}: {prompt.columns.get('answer')!r:.40}")
    if not dropped:
        return part
    if len(dropped) > max(1, _MOST_DROPPED * len(part.records)) or len(dropped) == len(part.records):
        listed = "; ".join(f"{count} have {reason} (first at {first[reason]})" for reason, count in reasons.items())
        raise InputError(
            f"Of the {len(part.records)} rows of {source_name(part.source)}, {listed}. "
            "Correct them, choose another reward, or name the gold answers' column with columns.answer."
        )
    report_drops(source_name(part.source), len(part.records) - len(dropped), reasons, first)
    return part.without(dropped, reasons)
