"""Append-only JSONL logs that can be wound back to a checkpoint."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any


def to_json(value: Any) -> str:
    """Strict JSON: a non-finite number becomes null."""
    return json.dumps(_finite(value), default=str)


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class StepLog:
    """One JSON object per line, each with a `step`, in rising order."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, records: Iterable[Mapping[str, Any]]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.writelines(to_json(record) + "\n" for record in records)

    def read(self) -> list[dict[str, Any]]:
        return [record for record, _ in self._whole_lines()]

    def rewind(self, step: int) -> None:
        """Drops what came after `step`, and a line that a kill cut short."""
        if self.path.exists():
            os.truncate(self.path, sum(size for record, size in self._whole_lines() if record["step"] <= step))

    def sync(self) -> None:
        if self.path.exists():
            with self.path.open("ab") as file:
                os.fsync(file.fileno())

    def _whole_lines(self) -> Iterator[tuple[dict[str, Any], int]]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for line in file:
                try:
                    record = json.loads(line)
                except ValueError:
                    return
                if line.endswith(b"\n"):
                    yield record, len(line)
