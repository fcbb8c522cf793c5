"""Lazy rearrangements of tensors, and arithmetic on them."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import accumulate
from threading import RLock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.core.model import Bytes, Floats, Ints, Tensor, Type, row_bytes

# Each slice of a transposed matrix needs all of its source. Slices are read in order, so the last few sources are kept.
_read_whole = lru_cache(maxsize=3)(Tensor.read_all)
_READING_WHOLE = RLock()


def values(tensor: Tensor, rows: slice | None = None) -> Floats:
    data = tensor.read(rows or slice(0, tensor.rows))
    if tensor.type == Type.BF16:
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(np.float16 if tensor.type == Type.F16 else np.float32).astype(np.float32, copy=False)


def computed(shape: tuple[int, ...], rows_of: Callable[[slice], Floats]) -> Tensor:
    def read(rows: slice) -> Bytes:
        with np.errstate(all="ignore"):  # whoever reads the result checks that it is finite
            return np.ascontiguousarray(rows_of(rows), np.float32).view(np.uint8)

    return Tensor(shape, Type.F32, read)


def scaled(tensor: Tensor, factor: float = 1, plus: float = 0) -> Tensor:
    """(tensor + plus) * factor, in F32."""
    if (factor, plus) == (1, 0):
        return tensor
    return computed(tensor.shape, lambda rows: (values(tensor, rows) + np.float32(plus)) * np.float32(factor))


def reshaped(tensor: Tensor, *shape: int) -> Tensor:
    """The same rows, stacked another way."""
    return replace(tensor, shape=shape)


def transposed(tensor: Tensor) -> Tensor:
    def read(part: slice) -> Bytes:
        with _READING_WHOLE:
            words = _words(_read_whole(tensor), tensor.type)
        # Two copies: the first is compact enough that transposing it stays in cache.
        return np.ascontiguousarray(words[:, part].copy().T).view(np.uint8)

    return Tensor((tensor.columns, tensor.rows), tensor.type, read)


def _words(data: Bytes, type: Type) -> NDArray[Any]:
    return data.view(f"u{row_bytes(type, 1)}")


def pick_columns(tensor: Tensor, columns: Ints) -> Tensor:
    def read(rows: slice) -> Bytes:
        return _words(tensor.read(rows), tensor.type).take(columns, axis=1).view(np.uint8)

    return Tensor((*tensor.shape[:-1], len(columns)), tensor.type, read)


def alternate_rows(tensor: Tensor, first: int) -> Tensor:
    """The even rows of each matrix if `first` is 0, and the odd ones if it is 1."""

    def read(rows: slice) -> Bytes:
        return np.ascontiguousarray(tensor.read(slice(2 * rows.start, 2 * rows.stop))[first::2])

    return Tensor((*tensor.shape[:-2], tensor.shape[-2] // 2, tensor.columns), tensor.type, read)


def concatenate(parts: Sequence[Tensor]) -> Tensor:
    if len({part.type for part in parts}) > 1:
        parts = [computed(part.shape, partial(values, part)) for part in parts]
    starts = [0, *accumulate(part.rows for part in parts)]

    def read(rows: slice) -> Bytes:
        pieces = [
            parts[i].read(slice(max(rows.start, starts[i]) - starts[i], min(rows.stop, starts[i + 1]) - starts[i]))
            for i in range(bisect_right(starts, rows.start) - 1, bisect_right(starts, rows.stop - 1))
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    return Tensor((starts[-1], parts[0].columns), parts[0].type, read)


def stack(matrices: Sequence[Tensor]) -> Tensor:
    return reshaped(concatenate(matrices), len(matrices), *matrices[0].shape)


def pair_rope_halves(tensor: Tensor, head_size: int) -> Tensor:
    """transformers rotates feature j of a head with j + size/2, and llama.cpp 2j with 2j + 1."""
    if len(tensor.shape) == 1:
        return reshaped(transposed(pair_rope_halves(transposed(tensor), head_size)), *tensor.shape)

    def read(rows: slice) -> Bytes:
        first = rows.start - rows.start % head_size
        heads = tensor.read(slice(first, rows.stop + -rows.stop % head_size))
        paired = heads.reshape(-1, 2, head_size // 2, heads.shape[1]).swapaxes(1, 2).reshape(heads.shape)
        return paired[rows.start - first : rows.stop - first]

    return Tensor(tensor.shape, tensor.type, read)


def ungroup(tensor: Tensor, *sizes: int) -> list[list[Tensor]]:
    """From rows that repeat a group of parts of these sizes, the pieces of each part."""
    groups = range(0, tensor.rows, sum(sizes))
    starts = accumulate(sizes[:-1], initial=0)
    return [[tensor.select_rows(g + start, size) for g in groups] for start, size in zip(starts, sizes, strict=True)]


def ungroup_qkv(tensor: Tensor, kv_heads: int, head_size: int) -> list[Tensor]:
    """Q, K and V, from rows that hold each KV head's queries, key and value together."""
    queries = tensor.rows // kv_heads - 2 * head_size
    return [concatenate(pieces) for pieces in ungroup(tensor, queries, head_size, head_size)]


def same_bytes(first: Tensor, second: Tensor) -> bool:
    return first.type == second.type and all(
        np.array_equal(first.read(rows), second.read(rows)) for rows in first.row_slices()
    )
