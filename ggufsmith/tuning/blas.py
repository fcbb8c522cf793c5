"""BLAS runs on one thread under our pool, so results do not depend on the thread count."""

from collections.abc import Iterator
from contextlib import contextmanager

from threadpoolctl import threadpool_limits

from ggufsmith.quant import _lapack  # noqa: F401  (SciPy's BLAS must be loaded before it can be limited)


@contextmanager
def blas_on_one_thread() -> Iterator[None]:
    with threadpool_limits(1, "blas"):
        yield
