"""The memory and threads that tuning runs with."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from threadpoolctl import threadpool_limits

from ggufsmith.core.memory import available_memory, fitting_at_once, spilling
from ggufsmith.core.model import Model
from ggufsmith.core.threads import thread_count
from ggufsmith.quant import _lapack  # noqa: F401  (SciPy's BLAS must be loaded before it can be limited)
from ggufsmith.runtime.backends.choice import BACKEND, HOST_BACKEND
from ggufsmith.runtime.backends.operations import Backend
from ggufsmith.runtime.passes.costs import Costs

log = logging.getLogger(__name__)


@contextmanager
def tuning_resources(model: Model, activations: int, scratch: Path, on_host: bool = False) -> Iterator[Backend]:
    """Gives the back end. So many bytes of activations stay on a GPU if they fit, and go to `scratch` if nowhere.

    BLAS runs on one thread under our pool, so that results do not depend on the thread count.
    """
    costs = Costs.of(model)
    ops = BACKEND.get()
    if on_host or activations + costs.tuning_memory(1) > ops.free_memory():
        ops = HOST_BACKEND.get()
    room = available_memory() - activations * (ops is HOST_BACKEND.get())
    if spills := room < costs.tuning_memory(1):
        log.info("tuning's activations would take %.1f GB, so they go to disk", activations / 1e9)
        room = available_memory() // 2
    at_once = max((count for count in range(1, thread_count() + 1) if costs.tuning_memory(count) <= room), default=1)
    with (
        threadpool_limits(1, "blas"),
        ops.lowered_precision(),
        fitting_at_once(at_once),
        spilling(scratch) if spills else nullcontext(),
    ):
        yield ops
