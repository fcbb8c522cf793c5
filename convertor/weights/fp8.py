"""FP8 weights, with a scale for the whole tensor, for each row or for each block."""

import numpy as np

from ggufsmith.convertor.config import Config
from ggufsmith.convertor.weights.checkpoint import Checkpoint
from ggufsmith.convertor.weights.reshape import computed, values
from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Floats, Tensor

DROPPED = {r".*\.(input|activation|k|v|kv)_scale(_ub)?": "scales for FP8 activations, which stay in full precision"}


def apply_scales(checkpoint: Checkpoint, config: Config) -> None:
    """Despite its name, `scale_inv` multiplies too."""
    block = config.section("quantization_config").get("weight_block_size")
    for name, stored in list(checkpoint.left.items()):
        scale_name = checkpoint.first_of(name + "_scale_inv", name + "_scale")
        if stored.dtype.startswith("F8") and scale_name in checkpoint:
            scales = checkpoint.take(scale_name)
            checkpoint.put(name, _scaled(checkpoint.take(name), scales, block, f"{stored.path}: {name}"), stored.path)


def _scaled(tensor: Tensor, scales: Tensor, block: list[int] | None, label: str) -> Tensor:
    height = tensor.rows // tensor.matrices
    is_column = scales.size in (tensor.matrices, tensor.rows) and not block
    grid = (scales.size, 1) if is_column else (scales.rows, scales.columns)
    bands = grid[0] // tensor.matrices  # of rows, in each matrix
    rows, columns = block or (-(-height // max(bands, 1)), -(-tensor.columns // grid[1]))
    if grid != (tensor.matrices * -(-height // rows), -(-tensor.columns // columns)):
        raise InputError(f"{label}: its scales are {scales.shape}, which does not tile {tensor.shape}")

    def read(part: slice) -> Floats:
        table = values(scales).reshape(grid)
        matrix, row = np.divmod(np.arange(part.start, part.stop), height)
        spread: Floats = table[matrix * bands + row // rows].repeat(columns, axis=1)[:, : tensor.columns]
        return values(tensor, part) * spread

    return computed(tensor.shape, read)
