"""Each kernel's speed on one core, and its share of what that core can do."""

import time

import numpy as np

from ggufsmith.core.cpu import build_name
from ggufsmith.core.model import Tensor, Type
from ggufsmith.display import table
from ggufsmith.quant.formats.codec import encode
from ggufsmith.runtime.backends import cpu
from ggufsmith.runtime.backends.cpu.isa import kernels
from ggufsmith.runtime.backends.cpu.resident import pack_resident
from ggufsmith.runtime.backends.operations import Heads
from ggufsmith.runtime.backends.sequences import Cache, Sequences

TYPES = (Type.F32, Type.BF16, Type.Q8_0, Type.Q6_K, Type.Q5_0, Type.Q4_K, Type.Q2_K, Type.IQ4_XS, Type.IQ2_S)
rng = np.random.default_rng(0)


def rate(amount, run, repeats=7):
    """Billions a second, at the best of several runs."""
    times = []
    for _ in range(repeats):
        start = time.thread_time()
        run()
        times.append(time.thread_time() - start)
    return amount / min(times) / 1e9


def weights(type, rows, columns):
    data = encode(rng.standard_normal((64, columns), np.float32), type)
    return Tensor.from_bytes((rows, columns), type, np.tile(data, (rows // 64, 1)))


def row(name, speed, peak, unit):
    return [name, f"{speed:.1f} {unit}", f"{peak:.1f}", f"{speed / peak:.0%}"]


peaks = {n: rate(kernels.spin_tile(n, 20000), lambda n=n: kernels.spin_tile(n, 20000)) for n in (1, 2, 4)}
memory = np.ones(40_000_000, np.uint64)
bandwidth = rate(memory.nbytes, memory.max)
rows = []
x = rng.standard_normal((528, 4096), np.float32)
for type in TYPES:
    matrix = cpu.pack(weights(type, 1024, 4096))
    speed = rate(x.size * 1024, lambda matrix=matrix: matrix(x))
    rows.append(row(f"Product, {type.name}", speed, peaks[matrix.scheme.per_word], "GMAC/s"))
q, k, v = (rng.standard_normal((512, width), np.float32) for width in (1024, 512, 512))
speed = rate(512 * q.size, lambda: cpu.attend(q, k, v, None, Heads(64, 64, 0.1), Sequences.of([(512, 0)]), ""))
rows.append(row("Attention, 512 tokens", speed, peaks[1], "GMAC/s"))
for type in TYPES[1:6]:
    (resident,) = pack_resident([tensor := weights(type, 1 << 16, 4096)])
    speed = rate(tensor.nbytes, lambda resident=resident: resident(x[:1], np.zeros(1, np.int64), Cache(1)))
    rows.append(row(f"One token, {type.name}", speed, bandwidth, "GB/s of the file"))
print(table([f"Kernel ({build_name(kernels)})", "Speed", "Peak", "Share"], rows))
