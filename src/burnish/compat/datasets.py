"""Safe-RLHF's and PaddleNLP's `NAME:proportion:path` specs, as sources."""

import re
from fractions import Fraction
from pathlib import Path
from typing import Any

from burnish.errors import InputError

# The conversation template of both tools.
TEMPLATE = "beaver"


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
    if (
        isinstance(spec, list)
        and len(spec) == 2
        and isinstance(spec[1], dict)
        and spec[1].keys() <= {"proportion", "path"}
    ):
        return str(spec[0]), spec[1].get("proportion", ""), str(spec[1].get("path") or "")
    raise InputError(f"{key}: {spec!r:.80} is not NAME[:PROPORTION[:PATH]].")


def _amount(key: str, proportion: Any) -> dict[str, Any]:
    top, _, bottom = ("/".join(map(str, proportion)) if isinstance(proportion, list) else str(proportion)).partition(
        "/"
    )
    try:
        amount = (
            {"count": int(top)} if bottom == "-1" else {"proportion": float(Fraction(top or 1) / Fraction(bottom or 1))}
        )
    except (ValueError, ZeroDivisionError):
        amount = {"proportion": -1}
    if min(amount.values()) < 0:
        raise InputError(f"{key}: the proportion {proportion!r} is not a number, a/b or n/-1.")
    return amount


def _source(key: str, name: str, path: str) -> dict[str, Any]:
    source: dict[str, Any] = {}
    if match := re.fullmatch(r"(?:PKU-Alignment/)?(PKU-SafeRLHF(?:-[13]0K)?)/(train|test)", name):
        source = {"path": f"PKU-Alignment/{match[1]}", "split": match[2], "columns": {"answer": "response_0"}}
    elif match := re.fullmatch(r"hh-rlhf-(helpful|harmless)-preference/(train|test)", name):
        source = {"path": "Anthropic/hh-rlhf", "split": match[2], **({} if path else {"subfolder": f"{match[1]}-base"})}
    elif name in ("alpaca", "stanford-alpaca"):
        source = {"path": "tatsu-lab/alpaca", "separator": " "}
    elif not path and Path(name).suffix:  # later versions of PaddleNLP take a bare file
        path = name
    elif not path:
        raise InputError(f"{key}: the dataset '{name}' is not a known one. Give its file, as in {name}::PATH.")
    if Path(path).suffix:  # a file has no splits
        source.pop("split", None)
    return source | ({"path": str(Path(path).expanduser())} if path else {})
