"""Append-only JSONL logs that can be wound back to a checkpoint."""

import json
import math
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from burnish.errors import InputError

_ESCAPED = re.compile(r"[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def to_json(value: Any) -> str:
    """Strict JSON: a non-finite number becomes null."""
    return json.dumps(_finite(value), default=str)


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_line(record: Mapping[str, Any]) -> str:
    """In any language it can be read and searched. What ends a line elsewhere, or cannot be printed, is escaped."""
    text = json.dumps(_finite(record), default=str, ensure_ascii=False)
    return _ESCAPED.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"


def file_mode(private: bool) -> int:
    """Before the umask."""
    return 0o600 if private else 0o666


def is_private(path: Path) -> bool:
    return path.exists() and not path.stat().st_mode & stat.S_IROTH


class StepLog:
    """One JSON object per line, each with a `step`, in rising order."""

    def __init__(self, path: Path, *, private: bool = False) -> None:
        self.path, self._private = path, private

    def append(self, records: Iterable[Mapping[str, Any]]) -> None:
        self.path.touch(file_mode(self._private))
        with self.path.open("a", encoding="utf-8") as file:
            file.writelines(map(to_line, records))

    def protect(self) -> None:
        """A log that is about to get private text may have begun without."""
        if self._private and self.path.exists():
            self.path.chmod(file_mode(private=True))

    def read(self) -> list[dict[str, Any]]:
        return [record for record, _ in self._whole_lines()]

    def refuse_other_lines(self) -> None:
        for _ in self._whole_lines():
            pass

    def rewind(self, step: int) -> None:
        """Drops what came after `step`, and a line that a kill cut short."""
        kept = sum(size for record, size in self._whole_lines() if record["step"] <= step)
        if self.path.exists() and kept < self.path.stat().st_size:
            os.truncate(self.path, kept)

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
                    if b"\0" in line or not line.endswith(b"\n"):  # what a power cut or a kill leaves
                        return
                    record = None
                if not isinstance(record, dict) or "step" not in record:
                    raise InputError(f"{self.path} is the run's log, but has lines that are not the run's. Move them.")
                if line.endswith(b"\n"):
                    yield record, len(line)


def latest_series(evaluations: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Those since the evaluation's rows or settings last changed, which can be compared with one another."""
    series = [list(lines) for _, lines in groupby(evaluations, lambda line: line.get("fingerprint"))]
    return series[-1] if series else []
