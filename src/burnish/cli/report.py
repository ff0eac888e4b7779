"""`burnish report`."""

from pathlib import Path

from burnish.cli.outputs import output_file
from burnish.errors import InputError
from burnish.observe.report import render
from burnish.training.files import write_text
from burnish.training.run_folder import RunFolder


def run_report(runs: list[Path], output: Path | None) -> None:
    page = render([(run, RunFolder(run).required_config()) for run in runs])
    output = output_file(output, runs[0] / "report.html" if len(runs) == 1 else Path("report.html"))
    try:
        write_text(output, page)
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}. Choose another --output.") from error
    print(output)
