"""Who did what when, from a run's trace: busy shares, the bottleneck and a picture."""

import json
import statistics
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Self

from burnish.config.schema import Config
from burnish.errors import InputError
from burnish.reporting.remedies import time_advice

# The phases in the legend's order. Any other is a forward pass without gradients, such as the reference's.
PHASES = {
    **{
        "sample": "#0072b2",
        "tool": "#8fb339",
        "score": "#56b4e9",
        "send": "#7b4fd0",
        "sync": "#cc79a7",
        "infer": "#f0e442",
    },
    **{"train": "#d55e00", "update": "#e69f00", "evaluate": "#009e73", "save": "#7f7f7f", "wait": "#88888833"},
}
_OWN_WORK = ("sample", "score", "sync", "infer", "train", "update", "evaluate", "save")  # each has its remedies
_MOST_TOOLS = 6  # with a row of their own. A model may call any name


@dataclass(frozen=True)
class Span:
    phase: str
    start: float  # seconds
    stop: float


@dataclass(frozen=True)
class Timeline:
    rows: dict[str, list[Span]]  # by actor; no two spans of a row overlap
    seconds: float
    calls: dict[str, list[Span]] = field(default_factory=dict)  # by tool; they may overlap

    @classmethod
    def read(cls, path: Path, most_bytes: int | None = None) -> Self:
        """Since the run was last started, or as much of that as the file's last bytes hold."""
        try:
            events = [event for event in json.loads(_tail(path, most_bytes)) if event["ph"] == "X"]
            loads = [event for event in events if event["name"] == "load" and _actor(event) == "trainer 0"]
            loaded = max((event["ts"] + event["dur"] for event in loads), default=0)
            events = [event for event in events if event["name"] != "load" and event["ts"] + event["dur"] > loaded]
            origin, rows = max(loaded, min(event["ts"] for event in events)), dict[str, list[Span]]()
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is missing or holds no step yet. Name a run that has trained.") from error
        calls = dict[str, list[Span]]()
        for event in events:
            start, stop = (max(0, time - origin) / 1e6 for time in (event["ts"], event["ts"] + event["dur"]))
            phase = event["name"] if event["name"] in PHASES else "infer"
            row = calls.setdefault(event["args"]["tool"], []) if phase == "tool" else rows.setdefault(_actor(event), [])
            row.append(Span(phase, start, stop))
        if not any(actor.startswith("trainer") for actor in rows):
            raise InputError(f"{path} holds no step yet. Name a run that has trained.")
        order = sorted(rows, key=lambda actor: (actor.split()[0], len(actor), actor))
        seconds = max(span.stop for row in rows.values() for span in row)
        return cls({actor: _flatten(rows[actor]) for actor in order}, seconds, _most_called(calls))

    @property
    def all_rows(self) -> dict[str, list[Span]]:
        """The actors', and for each tool the times at which some call of it ran."""
        return self.rows | {name: _union(calls) for name, calls in self.calls.items()}

    def _share(self, calls: list[Span]) -> float:
        return sum(span.stop - span.start for span in _union(calls)) / self.seconds

    def shares(self, actor: str) -> Counter[str]:
        totals: dict[str, float] = {}
        for span in self.rows[actor]:
            totals[span.phase] = totals.get(span.phase, 0) + (span.stop - span.start) / self.seconds
        return Counter(totals)

    def busy(self, actor: str) -> float:
        return sum(share for phase, share in self.shares(actor).items() if phase != "wait")

    def summary(self, config: Config) -> str:
        lines = []
        for actor in self.rows:
            phases = [f"{phase} {share:.0%}" for phase, share in self.shares(actor).most_common() if share >= 0.005]
            lines.append(f"{actor}: busy {self.busy(actor):.0%} ({', '.join(phases)})")
        for name, calls in self.calls.items():
            mean = statistics.fmean(call.stop - call.start for call in calls)
            lines.append(f"{name}: running {self._share(calls):.0%} (calls {len(calls):,}, mean {mean:.2g} s)")
        return "\n".join([*lines, f"Over {self.seconds:.1f} s. {self.bottleneck(config)}"])

    def bottleneck(self, config: Config) -> str:
        trainer, rollout = next(actor for actor in self.rows if actor.startswith("trainer")), config.rollout
        others = [actor for actor in self.rows if not actor.startswith("trainer")]
        slowest = max([trainer, *others], key=self.busy)
        both_are_busy = self.busy(trainer) > 0.2 and any(self.busy(actor) > 0.2 for actor in others)
        if rollout.workers and not rollout.lead and both_are_busy:
            staleness = 2 * rollout.steps_per_round * rollout.passes - 1
            return f"The bottleneck is that sampling and training take turns. Try rollout.max_staleness={staleness}."
        phase = next((name for name, _ in self.shares(slowest).most_common() if name in _OWN_WORK), "train")
        needs_workers = rollout.workers and slowest != trainer and phase != "sync"
        remedy = "more rollout.workers" if needs_workers else time_advice(config, phase)
        tools = self._share([call for calls in self.calls.values() for call in calls])
        if phase == "sample" and tools > 0.8 * self.shares(slowest)["sample"]:
            remedy = f"faster tools, since one is running for nearly all of that time, or {remedy}"
        return f"The bottleneck is {phase} on {slowest}. Try {remedy}."

    def draw(self, path: Path) -> None:
        from matplotlib.figure import Figure
        from matplotlib.patches import Patch

        rows = self.all_rows
        figure = Figure((10, 1.3 + 0.35 * len(rows)), layout="constrained")
        axes, used = figure.subplots(), {span.phase for row in rows.values() for span in row}
        for place, row in enumerate(rows.values()):
            bars, colours = [(s.start, s.stop - s.start) for s in row], [PHASES[span.phase] for span in row]
            axes.broken_barh(bars, (place - 0.4, 0.8), facecolors=colours, linewidth=0)
        shares = [*map(self.busy, self.rows), *map(self._share, self.calls.values())]
        labels = [f"{name}  {share:.0%}" for name, share in zip(rows, shares, strict=True)]
        axes.set_yticks(range(len(rows)), labels, parse_math=False)  # a tool's name is the model's text
        axes.set(xlim=(0, self.seconds), ylim=(len(rows) - 0.5, -0.5), xlabel="seconds")
        legend = [Patch(color=colour, label=phase) for phase, colour in PHASES.items() if phase in used]
        figure.legend(handles=legend, loc="outside upper center", ncols=len(legend), frameon=False, columnspacing=1)
        try:
            figure.savefig(path, dpi=110, format=path.suffix[1:] or "png")  # or matplotlib adds a suffix
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot write {path}: {error}. Choose another --output.") from error


def _tail(path: Path, most_bytes: int | None) -> bytes:
    """The trace has one event per line."""
    with path.open("rb") as file:
        if most_bytes is None or path.stat().st_size <= most_bytes:
            return file.read()
        file.seek(-most_bytes, 2)
        return b"[" + file.read().partition(b"\n")[2]


def _actor(event: dict) -> str:
    return event.get("args", {}).get("actor", "trainer 0")


def _most_called(calls: dict[str, list[Span]]) -> dict[str, list[Span]]:
    """By the name of the tool's row."""
    rows: dict[str, list[Span]] = {}
    for place, name in enumerate(sorted(calls, key=lambda name: -len(calls[name]))):
        row = f"tool {' '.join(name.split())[:24]}" if place < _MOST_TOOLS else "other tools"
        rows.setdefault(row, []).extend(calls[name])
    return rows


def _union(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(spans, key=lambda span: span.start):
        if merged and span.start <= merged[-1].stop:
            merged[-1] = Span(span.phase, merged[-1].start, max(merged[-1].stop, span.stop))
        else:
            merged.append(span)
    return merged


def _flatten(spans: list[Span]) -> list[Span]:
    """A span inside another, such as sampling in an evaluation, counts as the outer one, unless it is a wait."""
    edges = sorted((time, opens, index) for index, s in enumerate(spans) for time, opens in ((s.start, 0), (s.stop, 1)))
    flat, inside = [], set[int]()
    for (time, _, index), (following, *_) in pairwise(edges):
        inside ^= {index}
        if inside and following > time:
            shown = max((spans[place] for place in inside), key=lambda s: (s.phase == "wait", s.stop - s.start))
            flat.append(Span(shown.phase, time, following))
    return flat
