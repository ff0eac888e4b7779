"""`burnish timeline`."""

from pathlib import Path

from burnish.cli.outputs import output_file
from burnish.errors import InputError
from burnish.observe.terminal import logger, printable
from burnish.reporting.timeline import Timeline
from burnish.training.run_folder import RunFolder


def run_timeline(run: Path | None, output: Path | None) -> None:
    run = run or _newest_run()
    config = RunFolder(run).required_config()
    timeline, output = Timeline.read(run / "trace.json"), output_file(output, run / "timeline.png")
    timeline.draw(output)
    print(printable(timeline.summary(config)))
    logger.info(f"The picture of {run} is {output}.")


def _newest_run() -> Path:
    traces = [path for path in Path().rglob("trace.json") if path.with_name("config.yaml").is_file()]
    if not traces:
        raise InputError("There is no run below this folder. Name one: burnish timeline RUN")
    return max(traces, key=lambda path: path.stat().st_mtime).parent
