"""Where the time went, as a trace that Perfetto opens."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_END = b"\n]\n"


class Trace:
    def __init__(self) -> None:
        self._events: list[str] = []

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        start = time.time_ns() // 1000
        yield
        duration = time.time_ns() // 1000 - start
        self._events.append(json.dumps({"name": name, "ph": "X", "ts": start, "dur": duration, "pid": 0, "tid": 0}))

    def flush(self, path: Path) -> None:
        """Appends in place, so the cost does not grow with the run, and leaves valid JSON."""
        if not self._events:
            return
        path.touch()
        with path.open("r+b") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - len(_END)))
            intact = file.read() == _END
            file.seek(file.tell() - len(_END) if intact else 0)
            file.write((b",\n" if intact else b"[\n") + ",\n".join(self._events).encode() + _END)
            file.truncate()
        self._events.clear()
