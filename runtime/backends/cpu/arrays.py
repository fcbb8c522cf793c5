"""Arithmetic on whole arrays, and moving their rows and columns."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from ggufsmith.core.memory import new_floats
from ggufsmith.core.model import Floats, Ints
from ggufsmith.core.threads import parallel_map, slices
from ggufsmith.runtime.backends.cpu.isa import kernels
from ggufsmith.runtime.backends.cpu.replay import call, call_numpy
from ggufsmith.runtime.backends.cpu.tape import Pull, Rows, gradient_of

_ROWS = 512  # one task's share
_copy = partial(call_numpy, np.copyto)


def require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"mismatched shapes in {what}")


def by_size(x: Floats, size: int) -> Floats:
    """A view, as (tokens, heads, size)."""
    require(x.flags.c_contiguous and x.shape[1] % size == 0, "heads")
    return x.reshape(len(x), x.shape[1] // size, size)


def by_rows(work: Callable[..., object], *arrays: Floats, rows: int = _ROWS) -> None:
    """Work that takes each token alone, on side by side pieces of the arrays."""
    parallel_map(lambda part: work(*(array[part] for array in arrays)), slices(len(arrays[0]), rows))


def dots(a: Floats, b: Floats) -> Floats:
    """Of each pair of rows, as a column."""
    result: Floats = np.einsum("...j,...j->...", a, b)
    return result[..., None]


def put(x: Floats) -> Floats:
    return x


def get(x: Floats) -> Floats:
    return x


def column_squares(x: Floats) -> Floats:
    squares: Floats = np.einsum("ij,ij->j", x, x)
    return squares


def row_squares(x: Floats) -> Floats:
    return dots(x, x)[:, 0]


def zeros_like(x: Floats) -> Floats:
    out = new_floats(*x.shape)
    call_numpy(out.fill, 0)
    return out


def copy(x: Floats) -> Floats:
    out = new_floats(*x.shape)
    by_rows(_copy, out, x)
    return out


@gradient_of(copy)
def _copy_back(x: Floats) -> Pull:
    return lambda g: [g]


def add(x: Floats, y: Floats) -> Floats:
    call_numpy(np.add, x, y, x)
    return x


@gradient_of(add)
def _add_back(x: Floats, y: Floats) -> Pull:
    return lambda g: [g, g.copy()]


def multiply(x: Floats, y: Floats) -> Floats:
    call_numpy(np.multiply, x, y, x)
    return x


@gradient_of(multiply)
def _multiply_back(x: Floats, y: Floats) -> Pull:
    x = x.copy()
    return lambda g: [g * y, g * x]


def scale(x: Floats, factor: float | Floats) -> Floats:
    return multiply(x, np.asarray(factor, np.float32))


@gradient_of(scale)
def _scale_back(x: Floats, factor: float | Floats) -> Pull:
    return lambda g: [scale(g, factor)]


def split(x: Floats, widths: Sequence[int], heads: int = 1) -> list[Floats]:
    parts = [new_floats(len(x), heads * width) for width in widths]
    for part, place in zip(parts, _places(x, widths), strict=True):
        by_rows(_copy, part.reshape(place.shape), place)
    return parts


@gradient_of(split)
def _split_back(x: Floats, widths: Sequence[int], heads: int = 1) -> Pull:
    return lambda *gradients: [join(*gradients, heads=heads)]


def join(*parts: Floats, heads: int = 1) -> Floats:
    widths = [part.shape[1] // heads for part in parts]
    out = new_floats(len(parts[0]), heads * sum(widths))
    for part, place in zip(parts, _places(out, widths), strict=True):
        by_rows(_copy, place, part.reshape(place.shape))
    return out


@gradient_of(join)
def _join_back(*parts: Floats, heads: int = 1) -> Pull:
    return lambda g: split(g, [part.shape[1] // heads for part in parts], heads)


def _places(x: Floats, widths: Sequence[int]) -> list[Floats]:
    heads = by_size(x, sum(widths))
    return [heads[..., start:stop] for start, stop in pairwise(accumulate(widths, initial=0))]


def take_rows(x: Floats, rows: Ints) -> Floats:
    out = new_floats(len(rows), *x.shape[1:])
    call_numpy(x.take, rows, 0, out, "clip")
    return out


@gradient_of(take_rows)
def _take_rows_back(x: Floats, rows: Ints) -> Pull:
    return lambda g: [Rows(rows, g)]


def add_rows(x: Floats, y: Floats, gains: Floats, rows: Ints) -> Floats:
    require(y.shape == (len(rows), x.shape[1]) and len(gains) == len(rows), "a residual")
    require(not len(rows) or 0 <= rows.min() <= rows.max() < len(x), "a residual")
    call(kernels.add_rows, x, rows, gains, y)
    return x


@gradient_of(add_rows)
def _add_rows_back(x: Floats, y: Floats, gains: Floats, rows: Ints) -> Pull:
    def pull(g: Floats) -> list[Floats]:
        taken = g[rows]
        return [g, taken * gains[:, None], dots(taken, y)[:, 0]]

    return pull


def transpose_into(out: Floats, column: int, x: Floats, gains: Floats) -> None:
    """Write (gains * x) transposed, from `column` on."""
    require(x.shape == (len(gains), len(out)) and 0 <= column <= out.shape[1] - len(x), "a transposition")
    kernels.transpose_scaled(x, gains, out, column)
