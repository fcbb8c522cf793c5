"""Lazy rearrangements of a tensor's rows."""

from collections.abc import Sequence

import numpy as np

from ggufsmith.core.model import Bytes, Tensor


def pair_rope_halves(tensor: Tensor, head_size: int) -> Tensor:
    """transformers rotates feature j of a head with j + size/2, and llama.cpp 2j with 2j + 1."""
    if len(tensor.shape) == 1:
        halves = tensor.read_all().reshape(tensor.columns // head_size, 2, head_size // 2, -1)
        return Tensor.from_bytes(tensor.shape, tensor.type, halves.swapaxes(1, 2).flatten())

    def read(rows: slice) -> Bytes:
        first = rows.start - rows.start % head_size
        heads = tensor.read(slice(first, rows.stop + -rows.stop % head_size))
        paired = heads.reshape(-1, 2, head_size // 2, heads.shape[1]).swapaxes(1, 2).reshape(heads.shape)
        return paired[rows.start - first : rows.stop - first]

    return Tensor(tensor.shape, tensor.type, read)


def stack(matrices: Sequence[Tensor]) -> Tensor:
    """Matrices of one shape and type, along a new first axis."""
    height = matrices[0].rows

    def read(rows: slice) -> Bytes:
        parts = [
            matrices[i].read(slice(max(rows.start - i * height, 0), min(rows.stop - i * height, height)))
            for i in range(rows.start // height, (rows.stop - 1) // height + 1)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    return Tensor((len(matrices), *matrices[0].shape), matrices[0].type, read)


def same_bytes(first: Tensor, second: Tensor) -> bool:
    return first.type == second.type and all(
        np.array_equal(first.read(rows), second.read(rows)) for rows in first.row_slices()
    )
