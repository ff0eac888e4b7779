"""`burnish report`."""

import os
from itertools import count
from pathlib import Path

from burnish.cli.outputs import output_file
from burnish.errors import InputError
from burnish.reporting.report import is_report, read_page, render, reported_runs, shows_private_text
from burnish.store.files import write_text
from burnish.training.run_folder import RunFolder


def run_report(runs: list[Path], output: Path | None) -> None:
    page = render([(run, RunFolder(run).required_config()) for run in runs])
    output = output_file(output, _free_place(runs, page))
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
    return next(own for own in places if not os.path.lexists(own) or reported_runs(read_page(own)) == reported)
