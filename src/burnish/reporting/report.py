"""One offline page about one or several runs. Its size, and the time to write it, do not grow with a run."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from typing import IO, Any

from burnish.config.loading import flatten
from burnish.config.schema import Config
from burnish.errors import InputError
from burnish.observe.logs import is_private, latest_series, to_json
from burnish.reporting.timeline import PHASES, Timeline

_MOST_POINTS = 1000  # per curve
_SAMPLE_PLACES, _SAMPLES_PER_PLACE, _MOST_CHARACTERS = 40, 48, 2000
_MOST_EVENT_BYTES = 400_000


def render(runs: Sequence[tuple[Path, Config]]) -> str:
    data = {"runs": [_describe(*run) for run in runs], "colours": PHASES}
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


def _describe(folder: Path, config: Config) -> dict[str, Any]:
    metrics = list(_spread(folder / "metrics.jsonl", _MOST_POINTS, 1))
    for line in metrics:
        line["tokens_per_second"] = line.get("completion_tokens", line.get("tokens", 0)) / (line.get("seconds") or 1)
    return {
        "name": folder.absolute().name,
        "config": {key: to_json(value) for key, value in flatten(config.as_dict()).items()},
        "metrics": metrics,
        "evaluations": latest_series(list(_spread(folder / "eval.jsonl", _MOST_POINTS, 1))),
        "warnings": list(_spread(folder / "warnings.jsonl", _MOST_POINTS, 1)),
        "groups": _groups(folder / "samples.jsonl"),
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


def _groups(path: Path) -> list[dict[str, Any]]:
    samples, groups = _spread(path, _SAMPLE_PLACES, _SAMPLES_PER_PLACE), []
    for (step, prompt), group in groupby(samples, lambda sample: (sample["step"], sample["prompt"])):
        rows = [[s["reward"], _shorten(s["completion"]), s.get("error") or "truncated" * s["truncated"]] for s in group]
        groups.append({"step": step, "prompt": _shorten(prompt), "completions": rows})
    return groups


def _shorten(value: Any) -> str:
    text = value if isinstance(value, str) else "\n".join(f"{turn['role']}: {turn['content']}" for turn in value)
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"


def _timeline(path: Path, config: Config) -> dict[str, Any] | None:
    try:
        timeline = Timeline.read(path, _MOST_EVENT_BYTES)
    except InputError:
        return None
    rows = {actor: [[span.phase, span.start, span.stop] for span in row] for actor, row in timeline.rows.items()}
    return {"rows": rows, "seconds": timeline.seconds, "summary": timeline.summary(config)}
