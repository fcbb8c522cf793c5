"""A Dask cluster, as an executor."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

from ggufsmith.core.errors import InputError, blame


@contextmanager
def open_cluster(scheduler: str) -> Iterator[tuple[Executor, Callable[[], int]]]:
    """With a function that says how many jobs it can run at once, which changes as workers come and go."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError("a scheduler needs Dask: install ggufsmith[cluster]") from None
    with blame(scheduler, OSError, ValueError):
        client = Client(scheduler, set_as_default=False, timeout=20)
    with client:
        with blame(f"{scheduler}: no worker has joined", TimeoutError):
            client.wait_for_workers(1, timeout=600)
        yield client.get_executor(pure=False), lambda: sum(client.nthreads().values()) or 1
