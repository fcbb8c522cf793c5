"""The one thread pool. Kernels release the GIL, so plain threads run them side by side.

Maps may nest: a thread with nothing left to do takes items from the newest open map.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ggufsmith.core.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(eq=False)
class Map:
    function: Callable[[Any], Any]
    items: list[Any]
    depth: int
    context: Context  # the caller's, which each item runs in
    started: int = 0
    running: int = 0
    results: dict[int, Any] = field(default_factory=dict)
    errors: dict[int, BaseException] = field(default_factory=dict)

    def has_work(self) -> bool:
        return self.started < len(self.items) and not self.errors


class Pool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.changed = threading.Condition()
        self.maps: list[Map] = []
        self.closed = False

    def work(self, depth: int, finished: Callable[[], bool]) -> None:
        """Run items of maps nested at least `depth` deep. Outer items would pile up on this stack."""
        while True:
            with self.changed:
                while not finished():
                    job = next((m for m in reversed(self.maps) if m.depth >= depth and m.has_work()), None)
                    if job:
                        break
                    self.changed.wait()
                else:
                    return
                index = job.started
                job.started += 1
                job.running += 1
            self.run(job, index)
            job = None  # an idle thread must not keep the results alive

    def run(self, job: Map, index: int) -> None:
        context = job.context.copy()
        context.run(_depth.set, job.depth + 1)
        try:
            job.results[index] = context.run(job.function, job.items[index])
        except Exception as error:
            job.errors[index] = error
        finally:
            with self.changed:
                job.running -= 1
                if not job.running:
                    self.changed.notify_all()

    def map(self, job: Map) -> list[Any]:
        with self.changed:
            self.maps.append(job)
            self.changed.notify_all()
        try:
            self.work(job.depth, lambda: self.closed or not (job.running or job.has_work()))
        finally:
            with self.changed:
                self.maps.remove(job)
        if self.closed:
            raise CancelledError
        if job.errors:
            raise job.errors[min(job.errors)]
        return [job.results[index] for index in range(len(job.items))]

    def close(self) -> None:
        with self.changed:
            self.closed = True
            self.changed.notify_all()


_pool: ContextVar[Pool | None] = ContextVar("pool", default=None)
_depth: ContextVar[int] = ContextVar("depth", default=0)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def use_threads(count: int | None) -> Iterator[None]:
    """Run `parallel_map` on this many threads, the caller's included. None means every usable core."""
    count = usable_cores() if count is None else count
    if count < 1:
        raise InputError(f"the thread count must be at least 1, not {count}")
    with use_pool(Pool(count), count):
        yield


@contextmanager
def use_pool(pool: Pool, count: int) -> Iterator[None]:
    """Work is cut up for the pool's size, and done by `count` threads."""
    token = _pool.set(pool)
    workers = [threading.Thread(target=pool.work, args=(0, lambda: pool.closed)) for _ in range(count - 1)]
    try:
        for worker in workers:
            worker.start()
        yield
    finally:
        _pool.reset(token)
        pool.close()
        for worker in workers:
            if worker.is_alive():
                worker.join()


def thread_count() -> int:
    pool = _pool.get()
    return pool.size if pool else 1


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """The results in the order of the items. If items fail, the first one's error is raised."""
    pool = _pool.get()
    work = list(items)
    if pool and pool.closed:  # after Ctrl-C, the other threads stop here
        raise CancelledError
    if pool is None or pool.size == 1 or len(work) < 2:
        return [function(item) for item in work]
    return pool.map(Map(function, work, _depth.get(), copy_context()))


def slices(total: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, total)) for start in range(0, total, step)]
