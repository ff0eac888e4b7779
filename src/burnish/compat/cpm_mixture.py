"""BMTrain's mixtures: JSON lists of datasets, with their weights and transforms."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.compat.cpm_records import read_records
from burnish.data.readers import Row, file_kind
from burnish.errors import InputError, suggest, summarize

_ENTRY_KEYS = ("task_name", "dataset_name", "path", "weight", "transforms", "incontext_weight")


@dataclass(frozen=True)
class Entry:
    __qualname__ = "_Entry"  # the repr names a cache folder, whose path saved runs hold

    path: Path
    name: str | None = None
    task: str | None = None
    weight: float | None = None
    transforms: Any = None
    incontext: tuple[float, ...] = (1.0,)


def read_mixture(path: Path, task: str | None) -> list[Entry]:
    """A single dataset is a mixture of one. `task` picks a task by its number."""
    rows = list(read_records(path)) if path.is_file() and file_kind(path) == ".json" else []
    is_mixture = rows and rows[0].fields.keys() >= {"path", "task_name"}
    entries = [_entry(row, path.parent) for row in rows] if is_mixture else [Entry(path)]
    tasks = list(dict.fromkeys(entry.task for entry in entries))
    if task and int(task) >= len(tasks):
        raise InputError(f"--train-task-id is {task}, but {path} has {len(tasks)} tasks, counted from 0.")
    return [entry for entry in entries if entry.weight != 0 and (not task or entry.task == tasks[int(task)])]


def _entry(row: Row, home: Path) -> Entry:
    fields = row.fields
    if unknown := [name for name in fields if name not in _ENTRY_KEYS]:
        raise InputError(f"{row.where}: unknown key '{unknown[0]}'. {suggest(unknown[0], _ENTRY_KEYS)}")
    transforms = fields.get("transforms")
    transforms = home / transforms if isinstance(transforms, str) else transforms
    try:
        weight, incontext = float(fields.get("weight", 1)), tuple(map(float, fields.get("incontext_weight") or [1]))
        name = "/".join(filter(None, [fields["task_name"], fields.get("dataset_name")]))
        if min(weight, *incontext) < 0 or not sum(incontext):
            raise ValueError("weights cannot be negative")
        return Entry(home / fields["path"], name, fields["task_name"], weight, transforms, incontext)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{row.where}: not an entry of a mixture. {summarize(error)}") from error
