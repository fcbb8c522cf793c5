"""The `Backend` of our own kernels, whose arrays are NumPy's. Each operation's gradient stands beside it."""

from contextlib import nullcontext as lowered_precision

from ggufsmith.core.memory import available_memory as free_memory
from ggufsmith.core.threads import parallel_map as each
from ggufsmith.quant.rounding.algebra import HOST
from ggufsmith.runtime.backends.cpu.arrays import (
    add,
    add_rows,
    column_squares,
    copy,
    get,
    join,
    multiply,
    put,
    row_squares,
    scale,
    split,
    take_rows,
    zeros_like,
)
from ggufsmith.runtime.backends.cpu.attention import attend, rotate
from ggufsmith.runtime.backends.cpu.matrix import pack
from ggufsmith.runtime.backends.cpu.moments import moments
from ggufsmith.runtime.backends.cpu.recurrence import convolve, delta_rule, wkv
from ggufsmith.runtime.backends.cpu.resident import pack_resident
from ggufsmith.runtime.backends.cpu.routing import choose_experts, share_experts, sigmoid_of_dot
from ggufsmith.runtime.backends.cpu.rows import activate, add_bias, apply, normalise

__all__ = [
    "activate", "add", "add_bias", "add_rows", "algebra", "apply", "attend", "choose_experts", "column_squares",
    "convolve", "copy", "delta_rule", "each", "free_memory", "get", "join", "least_batch", "lowered_precision",
    "moments", "multiply", "normalise", "pack", "pack_resident", "put", "rotate", "row_squares", "scale",
    "share_experts", "sigmoid_of_dot", "split", "take_rows", "wkv", "zeros_like",
]  # fmt: skip

algebra = HOST
least_batch = 512
