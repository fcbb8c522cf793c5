"""What a back end computes. Arrays are (tokens, features) and its own; weights and indices come as NumPy's.

An operation that returns an array may overwrite its first argument to make it.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, NamedTuple, Protocol

from ggufsmith.core.model import Floats, Ints, Tensor
from ggufsmith.core.threads import Item, Result
from ggufsmith.quant.rounding.algebra import Algebra, Held
from ggufsmith.runtime.backends.sequences import Cache, Sequences

Array = Any
Elementwise = Literal["sigmoid", "tanh", "softplus", "squared_relu"]
NO_WINDOW = 1 << 40


class Precision(IntEnum):
    """The least that a product must have. Quantized weights meet 8-bit inputs at any, as they do in llama.cpp."""

    EXACT = 1  # F32 weights multiply in F32
    FINE = 2  # better than BF16
    ROUGH = 4  # 8 bits, which is enough for statistics


class Sample(NamedTuple):
    """Some tokens' vectors, and a factor on each."""

    values: Array
    gains: Floats


def token_count(samples: Iterable[Sample]) -> int:
    return sum(len(sample.gains) for sample in samples)


def tokens_of(samples: Sequence[Sample], tokens: slice) -> list[Sample]:
    """A run of their tokens, as views. Even an empty run has a sample."""
    taken = []
    first = 0
    for values, gains in samples:
        rows = slice(max(tokens.start - first, 0), min(tokens.stop - first, len(gains)))
        if rows.start < rows.stop:
            taken.append(Sample(values[rows], gains[rows]))
        first += len(gains)
    return taken or [Sample(samples[0].values[:0], samples[0].gains[:0])]


class Activation(IntEnum):
    SILU = 0
    GELU = 1  # in its tanh form
    CLAMPED_SILU = 2  # gpt-oss's: (clip(x, ±7) + 1) g sigmoid(1.702 g), where g = min(gate, 7)


@dataclass(frozen=True)
class Heads:
    """How queries meet keys."""

    size: int
    value_size: int
    scale: float
    window: int = NO_WINDOW  # how many positions a query sees, up to its own
    cap: float = 0.0  # on the scores, by tanh
    causal: bool = True


@dataclass(frozen=True)
class Routing:
    used: int  # experts for each token
    sigmoid: bool = False  # else softmax
    renormalise: bool = True  # the chosen experts' shares
    groups: int = 1
    groups_used: int = 1


@dataclass(frozen=True)
class Angles:
    cos: Floats  # (positions in a sequence, rotated pairs)
    sin: Floats
    head_size: int
    halves: bool  # feature j turns with j + pairs; else 2j with 2j + 1


# A weight matrix, where its device wants it: (tokens, columns) to (tokens, rows).
Product = Callable[[Array], Array]
# A stack of matrices for generation. It is given the inputs, a cell that holds the matrix's index, and the cache.
Resident = Callable[[Array, Ints, Cache], Array]


class Backend(Protocol):
    algebra: Algebra  # on the same device
    least_batch: int  # the tokens that keep it busy

    def each(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Tasks that use the device: side by side on the CPU, and in turn on a GPU."""

    def free_memory(self) -> int:
        """Bytes, where its weights are."""

    def lowered_precision(self) -> AbstractContextManager[None]:
        """Within this block, everything may be as coarse as a `FINE` product."""

    def put(self, x: Floats) -> Array: ...
    def get(self, x: Array) -> Floats: ...
    def pack(self, tensor: Tensor, precision: Precision = Precision.EXACT) -> Product: ...
    def pack_resident(self, tensors: Sequence[Tensor]) -> Sequence[Resident]: ...

    def column_squares(self, x: Array) -> Floats:
        """(features,): summed over the tokens."""

    def row_squares(self, x: Array) -> Floats:
        """(tokens,): summed over the features."""

    def moments(self, left: Sequence[Sample] | None, right: Sequence[Sample]) -> Held:
        """The outer products of the two sides, summed roughly over their tokens. Without `left`, a Gram matrix."""

    def zeros_like(self, x: Array) -> Array: ...
    def copy(self, x: Array) -> Array: ...
    def add(self, x: Array, y: Array) -> Array: ...
    def multiply(self, x: Array, y: Array) -> Array: ...
    def scale(self, x: Array, factor: float | Floats) -> Array: ...

    def add_bias(self, x: Array, biases: Floats, index: Ints) -> Array:
        """x + biases[index], where `index` holds one number."""

    def apply(self, x: Array, function: Elementwise) -> Array: ...

    def activate(self, x: Array, gate: Array | None, kind: Activation) -> Array:
        """x f(gate), or f(x) without a gate."""

    def normalise(self, x: Array, weight: Floats, epsilon: float, centre: bool) -> Array:
        """A new array: RMS norm, or layer norm if `centre`. A weight shorter than the rows applies to each head."""

    def split(self, x: Array, widths: Sequence[int], heads: int = 1) -> list[Array]:
        """New arrays. Each head is cut into these widths, and each part has all the heads."""

    def join(self, *parts: Array, heads: int = 1) -> Array:
        """The inverse of `split`."""

    def take_rows(self, x: Array, rows: Ints) -> Array: ...

    def add_rows(self, x: Array, y: Array, gains: Array, rows: Ints) -> Array:
        """x[rows] += gains y, in place. No row comes twice."""

    def sigmoid_of_dot(self, x: Array, weight: Floats) -> Array:
        """(tokens,)"""

    def choose_experts(self, logits: Array, bias: Floats | None, routing: Routing) -> Ints:
        """(tokens, used), in the experts' own order. `bias` is added to the scores."""

    def share_experts(self, logits: Array, choices: Ints, routing: Routing, scales: Floats) -> Array:
        """(tokens * used,): each chosen expert's score, times its scale."""

    def rotate(self, x: Array, angles: Angles) -> Array: ...

    # These mix a sequence's tokens. With a cache, they keep what later tokens need under `name`.

    def attend(
        self, q: Array, k: Array, v: Array, sinks: Floats | None, how: Heads, over: Sequences, name: str
    ) -> Array:
        """`sinks` has a score for each head, which takes weight and has no value."""

    def convolve(self, x: Array, taps: Floats, over: Sequences, name: str) -> Array:
        """A new array. `taps` is (length, features), and its last row meets the token itself."""

    def delta_rule(
        self, q: Array, k: Array, v: Array, log_decay: Array, beta: Array, key_of: Ints, over: Sequences, name: str
    ) -> Array:
        """S ← decay S, then S ← S + beta k (v - Sᵀk)ᵀ, and the result is Sᵀq. `key_of` has each head's key head."""

    def wkv(self, r: Array, k: Array, v: Array, w: Array, bonus: Floats, over: Sequences, name: str) -> Array:
        """The result is (S + bonus k vᵀ)ᵀr, then S ← exp(-exp(w)) S + k vᵀ. `bonus` is (heads, head size)."""
