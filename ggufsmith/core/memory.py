"""How much memory there is, and arrays that live on disk when it is too little."""

import math
import mmap
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import numpy as np

from ggufsmith.core.model import Floats
from ggufsmith.core.threads import Item, Result, slices, thread_count

_SLAB = 1 << 28  # bytes
_SMALL = 1 << 16  # bytes


def available_memory() -> int:
    """What is free, within any limit on this process or its container."""
    import psutil

    limits = [psutil.virtual_memory().available]
    process = psutil.Process()
    if sys.platform == "linux":
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_DATA, used.data), (psutil.RLIMIT_AS, used.vms)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                limits.append(limit - taken)
        limits += [limit - (used.rss - used.shared) for limit in _group_limits()]
    return max(0, min(limits))


def _group_limits() -> Iterator[int]:
    """Of Linux's control groups, in either version."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            for folder in (Path(group), *Path(group).parents):
                name = "memory.limit_in_bytes" if controller else "memory.max"
                with suppress(OSError, ValueError):
                    yield int(Path(f"/sys/fs/cgroup/{controller}{folder}/{name}").read_text())


class _Slabs:
    """Mapped, nameless files. Each goes when the last array in it does."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._rest = np.empty(0, np.uint8)

    def take(self, size: int) -> Floats:
        with self._lock:
            if size > len(self._rest):
                with tempfile.TemporaryFile(dir=self._folder) as file:
                    file.truncate(length := max(size, _SLAB))
                    if hasattr(os, "posix_fallocate"):  # so that a full disk is an error here, not a crash later
                        os.posix_fallocate(file.fileno(), 0, length)
                    self._rest = np.frombuffer(mmap.mmap(file.fileno(), length), np.uint8)
            taken = self._rest[:size]
            self._rest = self._rest[size + -size % 64 :]
        return taken.view(np.float32)


_slabs: ContextVar[_Slabs | None] = ContextVar("slabs", default=None)


@contextmanager
def spilling(folder: Path) -> Iterator[None]:
    """Within this block, the system may page `new_floats` out to this folder's disk."""
    token = _slabs.set(_Slabs(folder))
    try:
        yield
    finally:
        _slabs.reset(token)


def new_floats(*shape: int) -> Floats:
    """Uninitialised."""
    if (slabs := _slabs.get()) and (size := 4 * math.prod(shape)) > _SMALL:
        return slabs.take(size).reshape(shape)
    return np.empty(shape, np.float32)


_at_once: ContextVar[int] = ContextVar("at once", default=sys.maxsize)


@contextmanager
def fitting_at_once(count: int) -> Iterator[None]:
    """Within this block, `map_within_memory` runs no more items side by side."""
    token = _at_once.set(count)
    try:
        yield
    finally:
        _at_once.reset(token)


def map_within_memory(
    each: Callable[[Callable[[Item], Result], Iterable[Item]], list[Result]],
    function: Callable[[Item], Result],
    items: Iterable[Item],
) -> list[Result]:
    """`each`, for items that need much memory."""
    work = list(items)
    step = len(work) if _at_once.get() >= thread_count() else _at_once.get()
    return [result for part in slices(len(work), step or 1) for result in each(function, work[part])]
