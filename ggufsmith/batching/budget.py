"""Lets as many releases run at once as the workers, the memory and the disk allow."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

LOOK_AGAIN = 1.0  # seconds, after which more workers may have joined
_WORKER = 800_000_000  # bytes of memory, with torch loaded


@dataclass(frozen=True)
class Needs:
    memory: float
    disk: float

    @staticmethod
    def of(weight_bytes: int, presets: int) -> "Needs":
        """Generous, and from the size alone: a release that has more memory checks more, and spills less."""
        return Needs(_WORKER + 3 * weight_bytes, presets * weight_bytes / 2)


class Budget:
    def __init__(self, workers: Callable[[], int], total: Needs) -> None:
        self._workers = workers
        self._total = total
        self._running = list[Needs]()
        self._changed = threading.Condition()

    def side_by_side(self, needs: Needs) -> int:
        """How many such jobs could run."""
        return max(
            1, int(min(self._workers(), self._total.memory / needs.memory, self._total.disk / max(1, needs.disk)))
        )

    @contextmanager
    def turn(self, needs: Needs) -> Iterator[None]:
        """A job that is too large for the whole budget runs alone."""

        def fits() -> bool:
            jobs = [*self._running, needs]
            memory = sum(job.memory for job in jobs)
            disk = sum(job.disk for job in jobs)
            return len(jobs) == 1 or (
                len(jobs) <= self._workers() and memory <= self._total.memory and disk <= self._total.disk
            )

        with self._changed:
            while not fits():
                self._changed.wait(LOOK_AGAIN)
            self._running.append(needs)
        try:
            yield
        finally:
            with self._changed:
                self._running.remove(needs)
                self._changed.notify_all()
