"""The back end that a command runs on, which its passes hand to the modules."""

from contextvars import ContextVar

from ggufsmith.core.model import Tensor
from ggufsmith.runtime.backends import cpu
from ggufsmith.runtime.backends.operations import Backend, Precision, Product

BACKEND: ContextVar[Backend] = ContextVar("backend", default=cpu)
# For passes that hold all their activations at once, or study them on the host. Its arrays are NumPy's.
HOST_BACKEND: ContextVar[Backend] = ContextVar("host backend", default=cpu)


def host_product(tensor: Tensor, precision: Precision = Precision.EXACT) -> Product:
    return HOST_BACKEND.get().pack(tensor, precision)
