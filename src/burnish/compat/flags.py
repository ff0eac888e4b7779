"""Another tool's command line, followed by Burnish's overrides."""

import re
from collections import deque
from collections.abc import Sequence
from typing import Any

from burnish.compat.table import Key
from burnish.errors import InputError, suggest

_OVERRIDE = re.compile(r"[a-z_][\w.]*=")
_VALUE = re.compile(rf"(?!-|{_OVERRIDE.pattern})")  # a word that is neither a flag nor an override


def split_flags(words: Sequence[str], table: Sequence[Key]) -> tuple[list[tuple[str, Any]], list[str]]:
    """The flags' values, and the overrides. As in argparse, a long flag may be cut to a prefix that is its alone."""
    flags = {f"--{name.removeprefix('--')}": key for key in table for name in (key.name, key.also) if name}
    flags |= {key.short: key for key in table if key.short}
    rest, values, overrides = deque(words), list[tuple[str, Any]](), []
    while rest:
        word = rest.popleft()
        if _OVERRIDE.match(word):
            overrides.append(word)
            continue
        name, equals, attached = word.partition("=")
        key = _find(name, flags)
        if equals or (key.kind is bool and not (rest and _VALUE.match(rest[0]))):
            values.append((key.name, ([attached] if key.kind is list else attached) if equals else True))
            continue
        if not rest or rest[0] in flags:
            raise InputError(f"{name} needs a value.")
        taken = [rest.popleft()]
        while key.kind is list and rest and _VALUE.match(rest[0]):
            taken.append(rest.popleft())
        values.append((key.name, taken if key.kind is list else taken[0]))
    return values, overrides


def _find(name: str, flags: dict[str, Key]) -> Key:
    matches = [name] if name in flags else [flag for flag in flags if name.startswith("--") and flag.startswith(name)]
    if len(matches) > 1:
        raise InputError(f"{name} could be {' or '.join(matches[:6])}.")
    if not matches:
        hint = suggest(name, flags) if name.startswith("-") else "Overrides are key=value."
        raise InputError(f"Unknown flag '{name}'. {hint}")
    return flags[matches[0]]
