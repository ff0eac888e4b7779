"""What a run is made from, which its settings only name: models, functions and data."""

import glob
import hashlib
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from burnish.config.functions import function_digest
from burnish.config.schema import Config
from burnish.config.sources import DataSource
from burnish.data.sources import source_name
from burnish.training.inputs import Inputs


@dataclass
class Origin:
    inputs: Inputs
    functions: dict[str, str] = field(default_factory=dict)
    evaluated: dict[str, str] = field(default_factory=dict)  # what each evaluation says of its data
    private: bool = False


def function_digests(config: Config) -> dict[str, str]:
    """By the words that name each in a message."""
    lists: dict[str, list[Any]] = {
        "reward": [part.source for part in config.reward or ()],
        "safety.cost": [part.source for part in config.costs],
        "objective": [config.objective],
        "tools": config.tools,
        "env": [config.env],
        "agent": [config.agent],
        "data.layout": [source.layout for source in config.data],
        "ptx.data.layout": [source.layout for source in config.ptx.data] if config.ptx else [],
    }
    return {
        f"{key} {number}" if len(functions) > 1 else key: digest
        for key, functions in lists.items()
        for number, function in enumerate(functions, 1)
        if function and (digest := function_digest(function))
    }


def evaluation_label(config: Config, rows: str) -> dict[str, str]:
    """`rows` is their fingerprint. Two evaluations of a run with the same label can be compared."""
    names = ", ".join(map(source_name, config.eval_data or config.data))
    settings = config.eval.model_dump(include={"limit", "samples", "passing", "temperature"})
    return {
        "data": f"{names}, held out" if config.eval.split else names,
        "fingerprint": hashlib.sha256(f"{rows}{settings}".encode()).hexdigest()[:12],
    }


def has_private_data(config: Config) -> bool:
    """Whether a copy of some row in the run folder could be read by someone who cannot read the row itself."""
    sources = [*config.data, *(config.eval_data or ()), *(config.ptx.data if config.ptx else ())]
    if not all(isinstance(source.path, str) for source in sources):  # rows that are in no file
        return True
    shared = set(Path(config.output).resolve().parents)
    return any(
        not place.stat().st_mode & (stat.S_IXOTH if place.is_dir() else stat.S_IROTH)
        for file in _files(sources)
        for place in {file, *file.parents} - shared
    )


def _files(sources: Sequence[DataSource]) -> Iterator[Path]:
    for source in sources:
        name = str(source.path)
        for match in map(Path, [name, *glob.glob(name, recursive=True)]):  # noqa: PTH207 - the pattern may be absolute
            yield from (path.resolve() for path in (match, *match.rglob("*")) if path.is_file())
