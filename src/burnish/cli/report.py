"""`burnish report` and `burnish timeline`, which each write one file about runs."""

import os
from importlib.util import find_spec
from itertools import count
from pathlib import Path

from burnish.errors import InputError
from burnish.observe.terminal import logger, printable
from burnish.reporting.report import is_report, read_page, render, reported_runs, shows_private_text
from burnish.reporting.timeline import Timeline
from burnish.store.files import write_text
from burnish.training.run_folder import RunFolder


def run_report(runs: list[Path], output: Path | None) -> None:
    page = render([(run, RunFolder(run).required_config()) for run in runs])
    output = _output_file(output, _free_place(runs, page))
    try:
        write_text(output, page, private=shows_private_text(runs))
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}. Choose another --output.") from error
    print(output)


def _free_place(runs: list[Path], page: str) -> Path:
    """Only an earlier report of the same runs is replaced."""
    folder = runs[0] if len(runs) == 1 else Path()
    if len(runs) == 1 and is_report(folder / "report.html"):
        return folder / "report.html"
    places = (folder / (f"report-{number}.html" if number > 1 else "report.html") for number in count(1))
    reported = reported_runs(page)
    return next(path for path in places if not os.path.lexists(path) or reported_runs(read_page(path)) == reported)


def run_timeline(run: Path | None, output: Path | None) -> None:
    run = run or _newest_run()
    config = RunFolder(run).required_config()
    timeline, output = Timeline.read(run / "trace.json"), _output_file(output, run / "timeline.png")
    print(printable(timeline.summary(config)))
    if find_spec("matplotlib"):
        timeline.draw(output)
        logger.info(f"The picture of {run} is {output}.")
    else:
        logger.info("No picture is drawn, since that needs the extra timeline. Run: pip install matplotlib")


def _newest_run() -> Path:
    traces = [path for path in Path().rglob("trace.json") if path.with_name("config.yaml").is_file()]
    if not traces:
        raise InputError("There is no run below this folder. Name one: burnish timeline RUN")
    return max(traces, key=lambda path: path.stat().st_mtime).parent


def _output_file(given: Path | None, default: Path) -> Path:
    path = given or default
    if os.path.isdir(path):  # noqa: PTH112 - never raises
        raise InputError(f"--output: {path} is a folder. Name a file, as in --output {path / default.name}")
    return path
