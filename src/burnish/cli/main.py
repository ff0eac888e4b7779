"""The command line. Each command imports what it needs, so help and config errors do not wait for torch."""

import io
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from burnish import __version__
from burnish.cli.help import training_help
from burnish.errors import BurnishError
from burnish.observe.logs import to_json, to_line
from burnish.observe.terminal import logger

if TYPE_CHECKING:
    from burnish.config.schema import Config

app = typer.Typer(
    help="Post-train language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_FOREIGN_FLAGS = {"ignore_unknown_options": True}  # another tool's JSON may be followed by its own
ConfigAndSettings = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CONFIG] [key=value ...]", help="A YAML, TOML or JSON file, then dotted keys."),
]
Settings = Annotated[list[str] | None, typer.Argument(metavar="[key=value ...]", help="Dotted keys.")]


def _split(arguments: list[str] | None) -> tuple[str | None, list[str]]:
    """The config file, if there is one, and the settings."""
    arguments = arguments or []
    has_file = bool(arguments) and ("=" not in arguments[0] or os.path.exists(arguments[0]))  # noqa: PTH110 - never raises
    return arguments[0] if has_file else None, arguments[has_file:]


def _config(arguments: list[str] | None) -> "Config":
    from burnish.compat.adoption import adopt
    from burnish.compat.dialects import any_config

    return adopt(any_config(*_split(arguments)))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"burnish {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


@app.command()
def demo(settings: Settings = None) -> None:
    """Teach a small model word problems with GRPO, and show its completions before and after."""
    from burnish.cli.demo import run_demo

    run_demo(settings or [])


@app.command(context_settings=_FOREIGN_FLAGS, epilog=training_help())
def train(arguments: ConfigAndSettings = None) -> None:
    """Train, and print the result's folder. The same command again resumes."""
    config = _config(arguments)
    from burnish.training.start import run_training

    print(run_training(config).model)


@app.command(context_settings=_FOREIGN_FLAGS)
def check(
    arguments: ConfigAndSettings = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the config and the data counts as JSON.")] = False,
    whole_config: Annotated[bool, typer.Option("--all", help="Show the settings that are defaults too.")] = False,
) -> None:
    """Show a rendered sample, data counts, memory and the config. Loads no weights."""
    config = _config(arguments)
    from burnish.cli.check import run_check
    from burnish.training.inputs import refuse_output_in_model
    from burnish.training.resuming import prompted_as

    refuse_output_in_model(config)
    run_check(prompted_as(config, config.model), as_json=as_json, whole_config=whole_config)


@app.command(name="eval")
def evaluate(arguments: ConfigAndSettings = None) -> None:
    """Evaluate a model or a run, and print the metrics as JSON."""
    from burnish.cli.evaluate import evaluation_config

    config = evaluation_config(*_split(arguments))
    from burnish.training.evaluation import run_evaluation

    print(to_json(run_evaluation(config)))


@app.command()
def chat(
    model: Annotated[str, typer.Argument(help="A hub id, a model folder or a run.")], settings: Settings = None
) -> None:
    """Talk to a model or a run's result."""
    from burnish.cli.chat import run_chat

    run_chat(model, settings or [])


@app.command()
def generate(arguments: ConfigAndSettings = None) -> None:
    """Sample replies to each row, and print one line of JSON for each."""
    from burnish.cli.generate import generation_config

    config = generation_config(*_split(arguments))
    from burnish.training.generation import run_generation

    run_generation(config, lambda line: print(to_line(line), end="", flush=True))


@app.command()
def endpoint(
    model: Annotated[str, typer.Argument(help="A hub id, a model folder or a run.")],
    settings: Settings = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    token_env: Annotated[
        str | None, typer.Option(help="A variable that holds the API key that clients must send.")
    ] = None,
) -> None:
    """Serve a model through OpenAI's API, and print its base URL."""
    from burnish.cli.endpoint import run_endpoint

    run_endpoint(model, settings or [], (host, port), token_env)


@app.command()
def score(
    reward: Annotated[str, typer.Argument(help="As for the key `reward`.")],
    file: Annotated[Path, typer.Argument(help="Rows with `prompt`, `completion` and any other columns.")],
    settings: Settings = None,
    with_columns: Annotated[bool, typer.Option("--with-columns", help="Print each row's own columns too.")] = False,
) -> None:
    """Print {"reward": x} for each row, with "rewards" if it has several replies, or null if it cannot be scored."""
    from burnish.cli.score import run_score

    run_score(reward, file, settings or [], with_columns=with_columns)


@app.command()
def serve(
    reward: Annotated[str, typer.Argument(help="As for the key `reward`.")],
    settings: Annotated[list[str] | None, typer.Argument(metavar="[sandbox.key=value ...]", help="For `code`.")] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8731,
    token_env: Annotated[
        str | None, typer.Option(help="A variable that holds the token that clients must send.")
    ] = None,
    max_bytes: Annotated[int, typer.Option(min=1, help="The largest request.")] = 2**24,
    device: Annotated[str, typer.Option(help="Where a reward model runs.")] = "auto",
    trust_remote_code: Annotated[bool, typer.Option(help="Let a reward model run its own code.")] = False,
) -> None:
    """Serve a reward over HTTP, and print its URL."""
    from burnish.cli.serve import run_server, sandbox_of
    from burnish.config.parts import Runtime

    runtime = Runtime(device, trust_remote_code=trust_remote_code, sandbox=sandbox_of(settings or []))
    run_server(reward, runtime, (host, port), token_env, max_bytes)


@app.command()
def export(
    source: Annotated[Path, typer.Argument(metavar="RUN_OR_CHECKPOINT")],
    target: Annotated[Path, typer.Argument(metavar="DIR")],
    merge: Annotated[bool, typer.Option("--merge", help="Merge an adapter into its base model.")] = False,
    merge_into: Annotated[
        Literal["trained", "original"], typer.Option(help="After QLoRA: the base as it was quantised, or as released.")
    ] = "trained",
    precision: Annotated[Literal["fp32", "bf16", "fp16"], typer.Option(help="Of the weights.")] = "fp32",
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the base model's own code, to merge.")
    ] = False,
    push: Annotated[str | None, typer.Option(metavar="ORG/NAME", help="Also upload it to the hub, privately.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Let the pushed repository be public.")] = False,
) -> None:
    """Write a plain Hugging Face folder with a model card."""
    from burnish.training.export import export

    options: dict[str, Any] = {"merge": merge, "merge_into": merge_into, "push": push, "public": public}
    export(source, target, precision=precision, trust_remote_code=trust_remote_code, **options)
    print(target)


@app.command(name="from", context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
def translate(
    dialect: Annotated[str, typer.Argument(help="paddlenlp, safe-rlhf, bmtrain or colossalchat.")],
    words: Annotated[
        list[str] | None, typer.Argument(metavar="ARGS... [key=value ...]", help="Its command line, file or flags.")
    ] = None,
    only_print: Annotated[bool, typer.Option("--print", help="Write Burnish's YAML instead of running.")] = False,
    devices: Annotated[int | None, typer.Option(min=1, help="How many devices the job had.")] = None,
) -> None:
    """Run another tool's config or flags."""
    from burnish.compat.adoption import adopt
    from burnish.compat.dialects import read_job
    from burnish.compat.overrides import to_config
    from burnish.training.run_folder import dump_yaml

    job, overrides = read_job(dialect, [word for word in words or () if word != "--print"], devices)
    config = to_config(job, overrides)
    if only_print or "--print" in (words or ()):
        print(dump_yaml(config.as_dict()), end="")
        return
    from burnish.training.evaluation import run_evaluation
    from burnish.training.start import run_training

    print(run_training(adopt(config)).model if job.trains else to_json(run_evaluation(adopt(config))))


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...")],
    output: Annotated[Path | None, typer.Option(help="By default report.html, in the run if there is one.")] = None,
) -> None:
    """Write one offline page about these runs, and print its place."""
    from burnish.cli.report import run_report

    run_report(runs, output)


@app.command()
def timeline(
    run: Annotated[Path | None, typer.Argument(help="By default the newest run below this folder.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "--visualization", help="By default RUN/timeline.png.")
    ] = None,
) -> None:
    """Draw who did what when, and name the bottleneck."""
    from burnish.cli.report import run_timeline

    run_timeline(run, output)


@app.command(name="clear-cache")
def clear_cache() -> None:
    """Delete the cached tokens, and print how much that freed. Converted models stay, since runs name them."""
    from burnish.data.cache import clear_cache

    print(f"Freed {clear_cache() / 2**20:,.1f} MiB.")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # results are often files, whatever the locale
    try:
        app(prog_name="burnish")
    except (BurnishError, OSError) as error:
        logger.error(f"burnish: {error}")
        sys.exit(error.exit_code if isinstance(error, BurnishError) else 1)
