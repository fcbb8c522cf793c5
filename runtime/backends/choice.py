"""The back end that a command runs on, which its passes hand to the modules."""

from contextvars import ContextVar

from ggufsmith.runtime.backends import cpu
from ggufsmith.runtime.backends.operations import Backend

BACKEND: ContextVar[Backend] = ContextVar("backend", default=cpu)
# For passes that hold all their activations at once, or study them on the host. Its arrays are NumPy's.
HOST_BACKEND: ContextVar[Backend] = ContextVar("host backend", default=cpu)
