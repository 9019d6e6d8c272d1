"""Waiting for a compiler: saying so, and keeping it out of every time that is shown or recorded."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Stalls:
    depth: int = 0
    since: float = 0.0
    total: float = 0.0
    has_announced: bool = False
    announces_in_logs: bool = False

    def begin(self) -> None:
        """Stalls may nest."""
        if not self.depth:
            self.since = time.perf_counter()
        self.depth += 1

    def end(self) -> None:
        if self.depth == 1:
            self.total += time.perf_counter() - self.since
        self.depth = max(0, self.depth - 1)

    @contextmanager
    def one(self) -> Iterator[None]:
        self.begin()
        try:
            yield
        finally:
            self.end()

    def clock(self) -> float:
        """Seconds, which stand still during a stall."""
        return (self.since if self.depth else time.perf_counter()) - self.total

    def announce(self, message: str) -> None:
        """Once in a process, and unless a run is being logged, only on a terminal."""
        if not self.has_announced and sys.stderr and (self.announces_in_logs or sys.stderr.isatty()):
            self.has_announced = True
            print(message, file=sys.stderr, flush=True)

    @contextmanager
    def logged(self, wanted: bool) -> Iterator[None]:
        before, self.announces_in_logs = self.announces_in_logs, wanted
        try:
            yield
        finally:
            self.announces_in_logs = before


STALLS = Stalls()
