"""What a run folder remembers of its data, where that cannot be worked out from the data alone."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from burnish.config.files import read_config_file
from burnish.config.schema import Config
from burnish.data.dataset import Part
from burnish.data.format1 import Reading
from burnish.data.held_out import Masks
from burnish.data.sources import local_files
from burnish.observe.terminal import logger
from burnish.store.checkpoints import Checkpoint, list_checkpoints
from burnish.store.files import update_text
from burnish.store.record import saved_config


class StoredData:
    """A run that began in format 1 chose its held-out rows another way, and keeps them in `held_out.json`."""

    def __init__(
        self, config: Config, parts: list[Part[Any]], read_as_format1: Callable[[], Reading], *, training: bool
    ) -> None:
        self._config, self._parts, self._file = config, parts, Path(config.output, "held_out.json")
        is_continued = not config.afresh and (training or bool(config.eval.split))
        self.format1 = read_as_format1() if is_continued and _is_format1(self._file.parent) else None
        self._rows = self.format1.held_out if self.format1 else self._read_rows() if is_continued else None

    @property
    def rows_differ(self) -> bool:
        return bool(self.format1 and self.format1.changed_rows)

    def _read_rows(self) -> list[list[int]] | None:
        stored = json.loads(self._file.read_text(encoding="utf-8")) if self._file.is_file() else {}
        return stored["rows"] if stored.get("data") == [part.fingerprint for part in self._parts] else None

    def held_out(self, parts: list[Part[Any]]) -> Masks | None:
        if not self._rows:
            return None
        return [np.isin(part.index["row"], rows) for part, rows in zip(parts, self._rows, strict=True)]

    def upgrade(self, checkpoint: Checkpoint, *, is_recognised: bool) -> bool:
        """Whether a checkpoint in format 1 was trained on these rows. If so, their split is stored."""
        if not self.format1 or not (is_recognised or self._is_older_than(checkpoint)):
            return False
        changed = f", under which {self.format1.changed_rows} rows differ" if self.format1.changed_rows else ""
        logger.info(
            f"This run began in an earlier release. It goes on with today's reading of rows and templates{changed}."
        )
        if self._rows:
            if not is_recognised:
                logger.warning("its rows now read so differently that some held-out ones may have changed sides.")
            fingerprints = [part.fingerprint for part in self._parts]
            update_text(self._file, json.dumps({"data": fingerprints, "rows": self._rows}))
        return True

    def _is_older_than(self, checkpoint: Checkpoint) -> bool:
        """Files that have not changed since hold the same rows, even if a corrected reader finds others in them."""
        config, saved = self._config, (checkpoint.path / "manifest.json").stat().st_mtime
        stored = saved_config(self._file.parent)
        if not stored or stored.as_dict()["data"] != config.as_dict()["data"] or any(s.layout for s in config.data):
            return False
        by_source = [local_files(source, "train", text=config.method == "pretrain") for source in config.data]
        return all(files and max(file.stat().st_mtime for file in files) <= saved for files in by_source)


def _is_format1(run: Path) -> bool:
    checkpoints = list_checkpoints(run / "checkpoints")
    try:
        if checkpoints:
            return checkpoints[-1].manifest["format"] == 1
        return (run / "model").is_dir() and read_config_file(run).get("format") == 1
    except (OSError, ValueError, KeyError):  # damage, which resuming reports
        return False
