"""Threads that share each kernel call of generation."""

import threading
import weakref

from ggufsmith.core.threads import thread_count, usable_cores
from ggufsmith.runtime.backends.cpu.isa import kernels

_PATIENCE = 200_000  # looks for work before a helper sleeps: a few milliseconds


class Helpers:
    """They end when their owner does."""

    def __init__(self, owner: object) -> None:
        size = min(thread_count(), usable_cores())
        self.team = kernels.Team(size)
        self._wanted = threading.Event()
        self._dismissed = False
        weakref.finalize(owner, self._dismiss)
        for _ in range(size - 1):
            threading.Thread(target=self._work, daemon=True).start()

    def wake(self) -> None:
        self._wanted.set()

    def _work(self) -> None:
        while not self._dismissed and self._wanted.wait() and not self._dismissed:
            self._wanted.clear()
            self.team.help(_PATIENCE)

    def _dismiss(self) -> None:
        self._dismissed = True
        self._wanted.set()
