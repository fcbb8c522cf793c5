"""How long the steps of a release take on this machine, from trials of a few milliseconds each."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from ggufsmith.core.model import Floats, Tensor, Type
from ggufsmith.core.threads import thread_count, usable_cores, use_threads
from ggufsmith.defaults import CONTEXT
from ggufsmith.quant.formats.codec import encode
from ggufsmith.quant.formats.table import FORMATS, SPAN
from ggufsmith.quant.rounding.hessian import Gram, whole_sizes
from ggufsmith.runtime.backends import cpu
from ggufsmith.runtime.backends.choice import BACKEND
from ggufsmith.runtime.backends.cpu.matrix import TOKEN_BLOCK
from ggufsmith.runtime.backends.operations import Heads, Precision
from ggufsmith.runtime.backends.sequences import Sequences
from ggufsmith.tuning.fitting import rounded

_SERIAL_SHARE = 0.01  # of the work, that lies on its critical path
_TRIALS = 3


def _seconds(step: Callable[[], object]) -> float:
    def timed() -> float:
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    return min(timed() for _ in range(_TRIALS))


def _normal(rows: int, columns: int) -> Floats:
    return np.resize(np.random.default_rng(0).standard_normal(4099, np.float32), (rows, columns))


@dataclass(frozen=True)
class Rates:
    """Each method gives the seconds for one unit of work, with the threads' or the device's help."""

    cores: int

    @staticmethod
    def here() -> "Rates":
        return Rates(min(thread_count(), usable_cores()))

    def product(self, type: Type, precision: Precision = Precision.FINE) -> float:
        """For a multiply-add with weights of this type."""
        ops = BACKEND.get()
        rows = encode(_normal(32, 4 * SPAN), type)
        tokens, height = (TOKEN_BLOCK, 512) if ops is cpu else (ops.least_batch, 2048)
        product = ops.pack(Tensor.from_bytes((height, 4 * SPAN), type, np.tile(rows, (height // 32, 1))), precision)
        x = ops.put(_normal(tokens, 4 * SPAN))
        return self._on_device(lambda: ops.get(product(x)[:1])) / (tokens * height * 4 * SPAN)

    def algebra(self) -> float:
        """For a multiply-add in F32."""
        device = BACKEND.get().algebra
        x = device.put(_normal(size := min(device.tile, 2048), 4 * SPAN))
        other = device.put(_normal(4 * SPAN, size))
        return self._on_device(lambda: device.get((x @ other)[:1])) / (size * size * 4 * SPAN)

    def attention(self) -> float:
        """For one feature of one token in a chunk."""
        ops = BACKEND.get()
        x = ops.put(_normal(CONTEXT, width := 2 * SPAN))
        how = (Heads(128, 128, 0.01), Sequences.of([(CONTEXT, 0)]), "")
        return self._on_device(lambda: ops.get(ops.attend(x, x, x, None, *how)[:1])) / (CONTEXT * width)

    def activation(self) -> float:
        """For a number that goes into a matrix or comes out, which meets about two other operations."""
        ops = BACKEND.get()
        x = ops.put(_normal(max(4 * CONTEXT, ops.least_batch), width := 4 * SPAN))
        weight = np.ones(width, np.float32)
        return self._on_device(lambda: ops.get(ops.add(ops.normalise(x, weight, 1, False), x)[:1])) / (len(x) * width)

    def traffic(self) -> float:
        """For a byte that is copied on the host."""
        source = np.ones(1 << 25, np.uint8)
        return self._on_host(source.copy) / source.size

    def plain(self, type: Type) -> float:
        """For a weight that is rounded under an imatrix."""
        weights = _normal(32, 4 * SPAN)
        return self._on_host(lambda: encode(weights, type, np.ones(4 * SPAN, np.float32))) / weights.size

    def tuned(self, type: Type, scale_candidates: int) -> float:
        """For a weight in GPTQ's kernel."""
        if type not in FORMATS:
            return self.plain(type)
        hessian = Gram(np.eye(SPAN, dtype=np.float32), SPAN).hessian(whole_sizes([type]))
        weights = _normal(128, SPAN)
        return self._on_host(lambda: rounded(weights.copy(), hessian, type, scale_candidates)) / weights.size

    def _on_host(self, step: Callable[[], object]) -> float:
        with use_threads(1), threadpool_limits(1, "blas"):
            return _seconds(step) * (1 + _SERIAL_SHARE * (self.cores - 1)) / self.cores

    def _on_device(self, step: Callable[[], object]) -> float:
        if (ops := BACKEND.get()) is cpu:
            return self._on_host(step)
        with ops.lowered_precision():
            return _seconds(step)
