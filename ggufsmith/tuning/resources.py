"""The memory and threads that tuning runs with."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from threadpoolctl import threadpool_limits

from ggufsmith.core.memory import available_memory, spilling
from ggufsmith.core.model import Model
from ggufsmith.core.threads import thread_count
from ggufsmith.quant import _lapack  # noqa: F401  (SciPy's BLAS must be loaded before it can be limited)
from ggufsmith.runtime.passes.costs import Costs

log = logging.getLogger(__name__)


@contextmanager
def tuning_resources(model: Model, tokens: int, streams: int, scratch: Path) -> Iterator[None]:
    """Activations that would not fit in memory go to `scratch`.

    BLAS runs on one thread under our pool, so that results do not depend on the thread count.
    """
    costs = Costs.of(model)
    needed = costs.tuning_memory(min(streams - 1, thread_count())) + streams * costs.activations(tokens)
    if spills := needed > available_memory():
        log.info("tuning would take %.1f GB, so its activations go to disk", needed / 1e9)
    with threadpool_limits(1, "blas"), spilling(scratch) if spills else nullcontext():
        yield
