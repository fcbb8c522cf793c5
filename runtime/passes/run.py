"""A forward pass that is halted at a site."""

from collections import deque
from itertools import islice

import numpy as np

from ggufsmith.runtime.backends.operations import Array
from ggufsmith.runtime.modules.linear import Fork, Site, Steps


class Run:
    """It starts when its site is first asked for, and takes the branches of a fork in turn."""

    def __init__(self, steps: Steps[None]) -> None:
        self._steps = steps
        self._is_started = False
        self._site: Site | None = None
        self._branches: deque[Run] = deque()

    @property
    def site(self) -> Site | None:
        """None at the end."""
        if not self._is_started:
            self._is_started = True
            self._resume(None)
        return self._branches[0].site if self._branches else self._site

    @property
    def is_forked(self) -> bool:
        return bool(self._branches)

    def strands(self, most: int) -> list["Run"]:
        """The runs that can go on side by side, up to their last sites: the next branches, or else this one."""
        return list(islice(self._branches, most)) or [self]

    def send(self, outputs: list[Array]) -> None:
        if not self._branches:
            return self._resume(outputs)
        self._branches[0].send(outputs)
        if self._branches[0].site is None:
            self._branches.popleft()
        if not self._branches:
            self._resume([])

    def _resume(self, outputs: list[Array] | None) -> None:
        self._site = None
        with np.errstate(all="ignore"):  # callers check what comes out
            try:
                wanted = next(self._steps) if outputs is None else self._steps.send(outputs)
            except StopIteration:
                return
        if isinstance(wanted, Fork):
            self._branches.extend(map(Run, wanted.branches))
        else:
            self._site = wanted
