"""Where the time went, as a trace that Perfetto opens."""

import json
import os
import resource
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

_END = b"\n]\n"


class Trace:
    def __init__(self, actor: str = "trainer 0") -> None:
        self.actor, self._last_end = actor, time.time_ns() // 1000
        self._events: list[dict[str, Any]] = []
        self._named: set[str] = set()
        self._lanes: set[int] = set()  # in use

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        start = time.time_ns() // 1000
        yield
        self._record(name, start)

    @contextmanager
    def concurrent_span(self, name: str, **details: str) -> Iterator[None]:
        """On a lane of its own, below the process's."""
        start, lane = time.time_ns() // 1000, next(lane for lane in count(1) if lane not in self._lanes)
        self._lanes.add(lane)
        try:
            yield
        finally:
            self._lanes.remove(lane)
            times = {"ts": start, "dur": time.time_ns() // 1000 - start, "tid": lane}
            self._events.append({"name": name, "ph": "X", **times, "args": {"actor": self.actor, **details}})

    def close_gap(self, name: str) -> None:
        """Records the time since the last span."""
        self._record(name, self._last_end)

    def _record(self, name: str, start: int) -> None:
        self._last_end = time.time_ns() // 1000
        times = {"ts": start, "dur": self._last_end - start}
        self._events.append({"name": name, "ph": "X", **times, "args": {"actor": self.actor, **_peak_memory()}})

    def take(self) -> list[dict[str, Any]]:
        """The events so far, for the process that writes the trace to `add`."""
        events, self._events = self._events, []
        return events

    def add(self, events: list[dict[str, Any]]) -> None:
        self._events += events

    def _lines(self) -> Iterator[str]:
        for event in self.take():
            actor = event["args"]["actor"]
            row = {"pid": zlib.crc32(actor.encode()) >> 1, "tid": 0}
            if actor not in self._named:
                self._named.add(actor)
                yield json.dumps({"name": "process_name", "ph": "M", "dur": 0, **row, "args": {"name": actor}})
            yield json.dumps({**row, **event})

    def flush(self, path: Path) -> None:
        """Appends in place, so the cost does not grow with the run, and leaves valid JSON."""
        if not self._events:
            return
        path.touch()
        with path.open("r+b") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - len(_END)))
            intact = file.read() == _END
            file.seek(file.tell() - len(_END) if intact else 0)
            file.write((b",\n" if intact else b"[\n") + ",\n".join(self._lines()).encode() + _END)
            file.truncate()


def _peak_memory() -> dict[str, int]:
    """The process's so far."""
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10)
    torch = sys.modules.get("torch")
    gpu = {"peak_gpu_mib": torch.cuda.max_memory_allocated() >> 20} if torch and torch.cuda.is_initialized() else {}
    return {"peak_mib": host, **gpu}
