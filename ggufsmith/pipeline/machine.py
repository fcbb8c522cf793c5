"""The threads and the device that a command runs on."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ggufsmith.core.errors import InputError
from ggufsmith.core.threads import thread_count, use_threads


@contextmanager
def use_machine(threads: int | None, device: str) -> Iterator[None]:
    """`cpu` is our kernels, and `torch` is the GPU back end on torch's CPU device."""
    if not re.fullmatch(r"cpu|torch|mps|cuda(:\d+)?", device := device.lower()):
        raise InputError(f"unknown device {device!r}: choose from cpu, cuda, cuda:N, mps and torch")
    with ExitStack() as undo, use_threads(threads):
        if device != "cpu":
            from ggufsmith.runtime.backends.choice import BACKEND, HOST_BACKEND
            from ggufsmith.runtime.backends.offload import Offload
            from ggufsmith.runtime.backends.torch import Torch

            backend = Torch("cpu" if device == "torch" else device)
            undo.callback(backend.torch.set_num_threads, backend.torch.get_num_threads())
            backend.torch.set_num_threads(thread_count())
            undo.callback(BACKEND.reset, BACKEND.set(backend))
            undo.callback(HOST_BACKEND.reset, HOST_BACKEND.set(Offload(backend)))
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
                raise InputError(f"out of memory on {device}: use fewer threads, chunks or presets") from error
            raise
