"""How the rows of an array form sequences, and what generation keeps of the rows before them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ggufsmith.core.model import Ints


@dataclass(frozen=True)
class Cache:
    """What generation carries from one pass to the next, in the back end's own layouts."""

    context: int
    team: Any = None  # threads that share each of the CPU's kernel calls
    positions: dict[str, Any] = field(default_factory=dict)  # keys and values, which later ones can overwrite
    states: dict[str, Any] = field(default_factory=dict)  # recurrent, so they cannot be rewound


def kept(store: dict[str, Any], name: str, new: Callable[[], Any]) -> Any:
    if name not in store:
        store[name] = new()
    return store[name]


@dataclass(frozen=True)
class Sequences:
    """Each segment has its rows, and the positions that it keeps of those before it. More rows repeat the pattern.

    A segment that keeps none is a trunk. Any other is a branch from the end of the last trunk, or follows the cache.
    """

    segments: Ints  # (segments, 2)
    cache: Cache | None = None

    @staticmethod
    def of(segments: Iterable[tuple[int, int]], cache: Cache | None = None) -> "Sequences":
        return Sequences(np.array(list(segments), np.int64), cache)

    @cached_property
    def length(self) -> int:
        return int(self.segments[:, 0].sum())

    @property
    def positions(self) -> Ints:
        return np.concatenate([np.arange(past, past + rows) for rows, past in self.segments.tolist()])

    def trees(self, rows: int) -> list[list[slice]]:
        """The rows of each trunk, followed by those of its branches."""
        trees: list[list[slice]] = []
        first = 0
        for count, past in self.segments.tolist() * (rows // self.length):
            if not (past and trees):
                trees.append([])
            trees[-1].append(slice(first, first + count))
            first += count
        return trees

    @cached_property
    def previous(self) -> Ints:
        """For each row of the pattern, the row before it in its sequence, or -1."""
        previous = np.arange(self.length, dtype=np.int64) - 1
        for trunk, *branches in self.trees(self.length):
            previous[trunk.start] = -1
            previous[[branch.start for branch in branches]] = trunk.stop - 1
        return previous
