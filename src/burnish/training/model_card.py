"""An export's README.md: how the model was made, and how it scored. It names files, and never says where they are."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from burnish.config.loading import flatten
from burnish.config.schema import Config
from burnish.config.sources import DataSource
from burnish.observe.logs import StepLog, latest_series
from burnish.store.record import saved_config
from burnish.store.result import INPUTS, read_record, run_of

# The card has the first in other forms. The rest say where and how visibly the run went on, or may hold long texts.
_LEFT_OUT = re.compile(
    r"(format|method|model|revision|data|eval_data|output|save|device|cluster|log|checkpoint|sandbox|system_prompt)"
    r"(\..*)?|.*\.(python|token_env|rubric)"
)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\S+)?")
_LONGEST_TEXT = 100


def model_card(model: Path, base: str | None, merged_into: str | None) -> str:
    """`model` is what is exported, and `base` the model under it if it is an adapter."""
    run = run_of(model)
    config = saved_config(run) if run else None
    start = base or (config.model_at_revision if config and not config.from_scratch else None)
    is_adapter = bool(base) and not merged_into
    metadata: dict[str, Any] = {"library_name": "peft" if is_adapter else "transformers", "tags": ["burnish"]}
    metadata |= {"base_model": start.partition("@")[0]} if start and is_hub_id(start) else {}
    lines = [f"# {'A LoRA adapter' if is_adapter else 'A model'} trained with Burnish", ""]
    lines += [f"- Starting model: {_start_in_words(start, config)}"]
    lines += [f"- The adapter was merged into {merged_into}."] if merged_into else []
    if run and config:
        step = _step_of(model, run)
        metadata["tags"].append(config.method)
        if datasets := [source.path for source in config.data if is_hub_id(source.path)]:
            metadata["datasets"] = datasets
        lines += [f"- Method: `{config.method}`", f"- Steps: {step}", *_data(config), *_settings(config)]
        lines += _results(run, step)
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---\n\n" + "\n".join(lines) + "\n"


def _start_in_words(start: str | None, config: Config | None) -> str:
    if not start:
        return "random weights" if config else "unknown"
    if config and Path(start).parent.name == INPUTS:  # the run's own copy, whose name says nothing
        return "one that was loaded in Python" if Path(config.model).parent.name == INPUTS else _code(config.model)
    return _code(start)


def is_hub_id(name: Any) -> bool:
    return isinstance(name, str) and bool(_HUB_ID.fullmatch(name)) and not Path(name).exists()


def public(value: Any) -> Any:
    """A path becomes its last part, and a server's address is left out."""
    if isinstance(value, dict):
        return {key: public(item) for key, item in value.items() if not _LEFT_OUT.fullmatch(f".{key}")}
    if isinstance(value, list):
        return list(map(public, value))
    if not isinstance(value, str) or is_hub_id(value):
        return value
    value = re.sub(r"\w+://.*", "a server", value, flags=re.DOTALL)
    value = re.sub(r"""(^|(?<=[\s:='"(]))([A-Za-z]:\\|[~.]*/).*[/\\](?=.)""", "", value, flags=re.DOTALL)
    return value if len(value) <= _LONGEST_TEXT else f"a text of {len(value)} characters"


def _code(value: Any) -> str:
    return "`" + re.sub(r"[`|\s]+", " ", str(public(value))) + "`"


def _step_of(model: Path, run: Path) -> int:
    if model.resolve().parent.name.startswith("step-"):
        return int(model.resolve().parent.name.removeprefix("step-"))
    return read_record(run).step or max((line["step"] for line in StepLog(run / "metrics.jsonl").read()), default=0)


def _data(config: Config) -> list[str]:
    def described(source: DataSource) -> str:
        keys = source.model_dump(mode="json", exclude_defaults=True)
        details = "".join(f", {key} {_code(value)}" for key, value in keys.items() if key != "path")
        return _code(keys["path"]) + details

    lines = ["", "## Data", "", *(f"- Trained on {described(source)}" for source in config.data)]
    return lines + [f"- Evaluated on {described(source)}" for source in config.eval_data or ()]


def _settings(config: Config) -> list[str]:
    values = flatten(config.model_dump(mode="json", exclude_defaults=True))
    shown = {key: public(value) for key, value in values.items() if not _LEFT_OUT.fullmatch(key)}
    lines = (f"{' '.join(key.split())}: {json.dumps(value, ensure_ascii=False)}" for key, value in shown.items())
    return ["", "## Settings", "", "Those that differ from Burnish's defaults.", "", "```yaml", *lines, "```"]


def _results(run: Path, step: int) -> list[str]:
    def until_step(name: str) -> list[dict[str, Any]]:
        return [line for line in StepLog(run / name).read() if line["step"] <= step]

    tables = {"Held out": latest_series(until_step("eval.jsonl")), "Training batch": until_step("metrics.jsonl")}
    lines = ["", "## Results"]
    for title, series in tables.items():
        if series:
            ends = [series[0], *series[1:][-1:]]
            names = [name for name, value in ends[-1].items() if isinstance(value, float)]
            names = [name for name in names if name != "seconds" and not name.startswith("expert_load/")]
            lines += ["", "| " + " | ".join([title, *(f"Step {line['step']}" for line in ends)]) + " |"]
            lines += ["|---" * (1 + len(ends)) + "|"]
            lines += ["| " + " | ".join([_code(n), *(_figure(line.get(n)) for line in ends)]) + " |" for n in names]
    return lines


def _figure(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, int | float) else ""
