"""Where releases run. Both kinds are a `concurrent.futures.Executor` that outlives the death of a worker."""

import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from ggufsmith.core.errors import InputError
from ggufsmith.core.process import settle_process
from ggufsmith.pipeline.cluster import open_cluster

_TRIES = 3  # for a job whose worker dies, as Dask allows


class LocalPool(Executor):
    """Each worker is a pool of its own, so that its death fails no other job."""

    def __init__(self, size: int) -> None:
        self._threads = ThreadPoolExecutor(size)
        self._closed = False
        self._idle = queue.LifoQueue[Any]()
        self._workers = list[Any]()
        for _ in range(size):
            self._idle.put(None)

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Future[Any]:
        return self._threads.submit(self._run, function, *arguments, **named)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._closed = True
        for worker in self._workers:
            worker.shutdown(kill_workers=True)
        self._threads.shutdown(wait, cancel_futures=cancel_futures)

    def _run(self, function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        from loky import ProcessPoolExecutor

        worker = self._idle.get()
        try:
            for _ in range(_TRIES):
                if self._closed:
                    raise CancelledError
                if worker is None:
                    worker = ProcessPoolExecutor(1, initializer=_follow, initargs=(os.getpid(),))
                    self._workers.append(worker)
                try:
                    return worker.submit(function, *arguments, **named).result()
                except BrokenExecutor:
                    worker = None
            raise InputError(f"its worker died {_TRIES} times, perhaps for lack of memory")
        finally:
            self._idle.put(worker)


def _follow(parent: int) -> None:
    """A worker leaves Ctrl-C to the batch, and dies with it."""
    import psutil

    def watch(batch: psutil.Process) -> None:
        while batch.is_running() and os.getppid() == first_parent:
            time.sleep(0.2)
        os._exit(1)

    settle_process()
    first_parent = os.getppid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, args=(psutil.Process(parent),), daemon=True).start()


@contextmanager
def open_executor(scheduler: str | None, size: int) -> Iterator[tuple[Executor, Callable[[], int]]]:
    """The executor, and a function that says how many jobs it can now run at once."""
    if scheduler:
        with open_cluster(scheduler) as opened:
            yield opened
        return
    try:
        yield (pool := LocalPool(size)), lambda: size
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
