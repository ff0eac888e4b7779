"""Safe-RLHF's and PaddleNLP's `NAME:proportion:path` specs, as sources."""

import re
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

from burnish.errors import InputError

# The conversation template of both tools.
TEMPLATE = "beaver"
_ROWS = "burnish.compat.rows"
_NAMED: dict[str, dict[str, Any]] = {
    **{name: {"path": "tatsu-lab/alpaca", "separator": " "} for name in ("alpaca", "stanford-alpaca")},
    "firefly": {"path": "YeungNLP/firefly-train-1.1M", "columns": {"prompt": "input", "answer": "target"}},
    "moss-002-sft": {"inside": "*.json", "layout": f"{_ROWS}:moss_002"},
    "moss-003-sft": {"inside": "moss-003-sft-no-tools.jsonl", "layout": f"{_ROWS}:moss_003"},
}


def sources_of(key: str, specs: Any, **settings: Any) -> list[dict[str, Any]]:
    """`specs` is one text with commas, a list of texts, or Safe-RLHF's dump of [name, options] pairs."""
    sources = []
    for spec in specs.split(",") if isinstance(specs, str) else specs if isinstance(specs, list) else [specs]:
        name, proportion, path = _parts(key, spec)
        amount = _amount(key, proportion)
        if any(amount.values()):
            sources.append({**_source(key, name, path), **amount, **settings})
    if not sources:
        raise InputError(f"{key} names no data.")
    return sources


def _parts(key: str, spec: Any) -> tuple[str, Any, str]:
    if isinstance(spec, str) and spec.count(":") <= 2:
        name, proportion, path = [*spec.strip().split(":"), "", ""][:3]
        return name, proportion, path
    match spec:
        case [name, dict(options)] if options.keys() <= {"proportion", "path"}:
            return str(name), options.get("proportion", ""), str(options.get("path") or "")
    raise InputError(f"{key}: {spec!r:.80} is not NAME[:PROPORTION[:PATH]].")


def _amount(key: str, proportion: Any) -> dict[str, Any]:
    text = "/".join(map(str, proportion)) if isinstance(proportion, list) else str(proportion)
    top, _, bottom = text.partition("/")
    with suppress(ValueError, ZeroDivisionError):
        amount = int(top) if bottom == "-1" else float(Fraction(top or 1) / Fraction(bottom or 1))
        if amount >= 0:
            return {"count" if bottom == "-1" else "proportion": amount}
    raise InputError(f"{key}: the proportion {proportion!r} is not a number, a/b or n/-1.")


def is_bare_file(spec: str) -> bool:
    return bool(re.fullmatch(r"[^:]+\.\w+", spec))


def _source(key: str, name: str, path: str) -> dict[str, Any]:
    source = _named(name)
    if not source and not path and is_bare_file(name):  # later versions of PaddleNLP take one
        path = name
    if not path and "path" not in source:
        problem = "is read from your own copy" if source else "is not a known one"
        raise InputError(f"{key}: the dataset '{name}' {problem}. Give its file, as in {name}::PATH.")
    if not path:
        return source
    place, inside = Path(path).expanduser(), source.pop("inside", "")
    if place.suffix and not place.is_dir():  # a file has no parts
        source = {name: value for name, value in source.items() if name not in ("split", "subfolder")}
    if place.is_dir():
        inside = source.pop("subfolder", inside)
        place = place / inside if (place / inside).exists() or "*" in inside else place
    return source | {"path": str(place)}


def _named(name: str) -> dict[str, Any]:
    """The datasets that the tools register, under all their aliases. `inside` is the part of a folder to read."""
    if match := re.fullmatch(r"(?:PKU-Alignment/)?(PKU-SafeRLHF(?:-[13]0K)?)/(train|test)", name):
        return {"path": f"PKU-Alignment/{match[1]}", "split": match[2], "columns": {"answer": "response_0"}}
    side = r"(?:-(helpful|harmless))?-{}(?:/(helpful|harmless)-base)?"
    if match := re.fullmatch(rf"hh(?:-rlhf)?{side.format('preference')}/(train|test)", name):
        return {"path": "Anthropic/hh-rlhf", "split": match[3], **_hh_part(match)}
    if match := re.fullmatch(rf"hh(?:-rlhf)?{side.format('dialogue')}", name):
        source = {"path": "PKU-Alignment/processed-hh-rlhf", "split": "train", "layout": f"{_ROWS}:hh_dialogue"}
        return source | _hh_part(match)
    return dict(_NAMED.get(name, {}))


def _hh_part(match: re.Match[str]) -> dict[str, str]:
    side = match[1] or match[2]
    return {"subfolder": f"{side}-base"} if side else {}
