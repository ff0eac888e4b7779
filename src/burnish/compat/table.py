"""A dialect's keys. One table drives the translation, the run's summary and the docs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from burnish.errors import InputError, suggest

_TRUTH = dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True)
_TRUTH |= dict.fromkeys(("0", "false", "f", "no", "n", "off"), False)
NO_LIMIT = 10**6  # for a bound that the other tool does not have


@dataclass(frozen=True)
class Key:
    name: str
    default: Any
    kind: Any  # a type, or a tuple of choices
    becomes: str = ""  # Burnish's keys
    note: str = ""  # how; or, where it becomes nothing, why
    direct: bool = False  # the value is copied as it is
    refused: bool = False  # any value but the default
    scopes: tuple[str, ...] = ()  # the algorithms or stages that have it; empty is all
    short: str = ""
    also: str = ""  # another name for it
    least: float = -math.inf

    def convert(self, value: Any) -> Any:
        if value is None or self.kind is object:
            return value
        text = str(value).strip().lower()
        if isinstance(self.kind, tuple):
            choices = {str(choice).lower(): choice for choice in self.kind}
            if text not in choices:
                raise InputError(f"{self.name}: {value!r} is not available. {suggest(text, choices)}")
            return choices[text]
        if self.kind is bool and text in _TRUTH:
            return _TRUTH[text]
        if self.kind is list and isinstance(value, str):
            return [value]
        if self.kind in (str, list) and isinstance(value, self.kind):
            return value
        number = _number(text)
        in_range = number >= self.least and (math.isfinite(number) or number == self.default)
        if in_range and (self.kind is float or (self.kind is int and number % 1 == 0)):
            return self.kind(number)
        wanted = {bool: "0, 1, true or false", int: "a whole number", float: "a number", str: "text", list: "a list"}
        bound = f" of at least {self.least:g}" * math.isfinite(self.least)
        raise InputError(f"{self.name} should be {wanted[self.kind]}{bound}, but is {value!r:.60}.")


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _key(name: str, default: Any, options: dict[str, Any], **facts: Any) -> Key:
    """A flag's name may start with its short form, as in "-m --model"."""
    short, _, name = name.rpartition(" ")
    kind, scopes = options.pop("kind", str if default is None else type(default)), options.pop("only", "").split()
    return Key(name, default, kind, short=short, scopes=tuple(scopes), **options, **facts)


def same(name: str, default: Any, becomes: str, note: str = "", **options: Any) -> Key:
    return _key(name, default, options, becomes=becomes, note=note, direct=True)


def derived(name: str, default: Any, becomes: str, note: str = "", **options: Any) -> Key:
    return _key(name, default, options, becomes=becomes, note=note)


def count(name: str, default: Any, becomes: str, note: str = "", **options: Any) -> Key:
    return derived(name, default, becomes, note, kind=int, least=1, **options)


def idle(name: str, default: Any, reason: str, **options: Any) -> Key:
    return _key(name, default, options, note=reason)


def refused(name: str, default: Any, advice: str, **options: Any) -> Key:
    return _key(name, default, options, note=advice, refused=True)


@dataclass
class Job:
    """Another tool's settings on their way to ours."""

    table: Mapping[str, Key]
    given: dict[str, Any]
    devices: int | None = None
    keys: dict[str, Any] = field(default_factory=dict)  # Burnish's, dotted
    differences: list[str] = field(default_factory=list)
    # Burnish's keys that the job or an override must give, each with its own message or none.
    required: dict[str, str] = field(default_factory=lambda: {"model": "", "data": ""})
    columns: dict[str, str] = field(default_factory=dict)  # the job's names, also for data that an override gives
    trains: bool = True
    _read: set[str] = field(default_factory=set)
    _scope: str = ""

    @classmethod
    def of(cls, table: Sequence[Key], values: Iterable[tuple[str, Any]], devices: int | None) -> "Job":
        """A repeated key keeps its last value, and null or an empty text stands for the default."""
        rows = {key.name: key for key in table}
        spellings = rows | {key.also: key for key in rows.values() if key.also}
        given, unknown = {}, []
        for name, value in values:
            if key := spellings.get(name):
                given[key.name] = key.convert(None if value == "" else value)
            else:
                unknown.append(str(name))
        given = {name: value for name, value in given.items() if value is not None}
        for name, value in given.items():  # first, since a refused feature comes with keys of its own
            if rows[name].refused and value != rows[name].default:
                raise InputError(f"{name}: {rows[name].note}.")
        if unknown:
            raise InputError(f"Unknown key '{unknown[0]}'. {suggest(unknown[0], spellings)}")
        return cls(rows, given, devices)

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return self.given.get(name, self.table[name].default)

    def copy_direct(self, scope: str = "") -> None:
        self._scope = scope
        for key in self.table.values():
            if key.direct and (not key.scopes or scope in key.scopes):
                self.set({key.becomes: self[key.name]})

    def set(self, keys: Mapping[str, Any]) -> None:
        self.keys |= {key: value for key, value in keys.items() if value is not None}

    def link(self, name: str, path: str | None) -> None:
        """Makes something of the run folder appear where the other tool would have written it."""
        if path:
            self.keys.setdefault("log.links", []).append({"name": name, "at": path})

    def differ(self, what: str, override: str = "") -> None:
        self.differences.append(what + f" For the source's behaviour: {override}" * bool(override))

    def summary(self) -> list[str]:
        reasons: dict[str, list[str]] = {}
        for key in (self.table[name] for name in self.given):
            if not key.refused and (not key.becomes or key.name not in self._read):
                is_foreign = key.scopes and self._scope not in key.scopes
                unused = f"only for {', '.join(key.scopes)}" if is_foreign else "not used by this job"
                reasons.setdefault(unused if key.becomes else key.note, []).append(key.name)
        mapped = len(self.given) - sum(map(len, reasons.values()))
        lines = [f"No effect here ({reason}): {', '.join(names)}." for reason, names in reasons.items()]
        return [f"Translated {mapped} of {len(self.given)} settings.", *lines, *self.differences]
