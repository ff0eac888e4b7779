"""One offline page about one or several runs. Its size, and the time to write it, do not grow with a run."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

from burnish.config.loading import flatten
from burnish.config.schema import Config
from burnish.errors import InputError
from burnish.observe.logs import is_private, latest_series, to_json, to_line
from burnish.reporting.conversations import groups_of
from burnish.reporting.ranking import rank
from burnish.reporting.timeline import PHASES, Timeline

_MOST_POINTS = 1000  # per curve
_SAMPLE_PLACES, _SAMPLES_PER_PLACE = 40, 48
_MOST_EVENT_BYTES = 400_000


def render(runs: Sequence[tuple[Path, Config]]) -> str:
    folders, configs = zip(*runs, strict=True)
    described = [_describe(*run, name) for run, name in zip(runs, _names(folders), strict=True)]
    logs = ([run[log] for run in described] for log in ("evaluations", "metrics"))
    data = {"runs": described, "colours": PHASES, "ranking": rank(configs, *logs) if len(runs) > 1 else None}
    # With every "<" escaped, no text in the data can close the script element.
    page = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    return page.replace("DATA_GOES_HERE", to_json(data).replace("<", "\\u003c"))


def reported_runs(page: str) -> list[str] | None:
    """The folders in which the runs of a page were made. None for a page that is no report of Burnish's."""
    data = re.search(r'<title>Burnish report</title>.*?id="data">(.*?)</script>', page, re.DOTALL)
    try:
        return [run["config"]["output"] for run in json.loads(data[1])["runs"]] if data else None
    except (ValueError, KeyError, TypeError):
        return None


def read_page(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


def is_report(path: Path) -> bool:
    return reported_runs(read_page(path)) is not None


def shows_private_text(runs: Sequence[Path]) -> bool:
    return any(is_private(run / name) for run in runs for name in ("samples.jsonl", "warnings.jsonl"))


def _names(folders: Sequence[Path]) -> list[str]:
    """As much of each path's end as tells the runs apart."""
    paths, depth = [folder.resolve().parts for folder in folders], 1
    while len({path[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return [str(Path(*path[-depth:])) for path in paths]


def _describe(folder: Path, config: Config, name: str) -> dict[str, Any]:
    metrics = list(_spread(folder / "metrics.jsonl", _MOST_POINTS, 1))
    for line in metrics:
        line["tokens_per_second"] = line.get("completion_tokens", line.get("tokens", 0)) / (line.get("seconds") or 1)
    return {
        "name": name,
        "config": {key: to_line(value).rstrip() for key, value in flatten(config.as_dict()).items()},
        "metrics": metrics,
        "evaluations": latest_series(list(_spread(folder / "eval.jsonl", _MOST_POINTS, 1))),
        "warnings": list(_spread(folder / "warnings.jsonl", _MOST_POINTS, 1)),
        "groups": groups_of(_spread(folder / "samples.jsonl", _SAMPLE_PLACES, _SAMPLES_PER_PLACE), config),
        "timeline": _timeline(folder / "trace.json", config),
    }


def _spread(path: Path, places: int, each: int) -> Iterator[dict[str, Any]]:
    """A short log whole. Of a long one, `each` lines from evenly spaced places, the start and the end among them."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        head = list(islice(file, places * each + 1))
        is_short = len(head) <= places * each
        lines = head if is_short else _from_places(file, places, each, sum(map(len, head)) // len(head))
        for line in lines:
            with suppress(ValueError):  # one that is being written
                yield json.loads(line)


def _from_places(file: IO[bytes], places: int, each: int, typical: int) -> Iterator[bytes]:
    last, reached = file.seek(0, 2) - 2 * (each + 1) * typical, 0
    for place in range(places):
        file.seek(max(reached, last * place // (places - 1)))
        if file.tell() > reached:
            file.readline()
        yield from file if place == places - 1 else islice(file, each)
        reached = file.tell()


def _timeline(path: Path, config: Config) -> dict[str, Any] | None:
    try:
        timeline = Timeline.read(path, _MOST_EVENT_BYTES)
    except InputError:
        return None
    rows = {name: [[span.phase, span.start, span.stop] for span in row] for name, row in timeline.all_rows.items()}
    return {"rows": rows, "seconds": timeline.seconds, "summary": timeline.summary(config)}
