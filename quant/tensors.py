"""Whole models, lazily checked or given other types."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from gguf import GGML_QUANT_VERSION

from ggufsmith.core.errors import InputError, blame
from ggufsmith.core.marks import OF_ROUNDING
from ggufsmith.core.model import Bytes, Floats, Model, Tensor, Type, Value
from ggufsmith.core.threads import parallel_map
from ggufsmith.quant.formats.codec import INTEGER_TYPES, SUPPORTED, all_finite, decode, recode
from ggufsmith.quant.planning.presets import Plan
from ggufsmith.quant.planning.roles import is_quantizable
from ggufsmith.quant.rounding.imatrix import Imatrix
from ggufsmith.quant.rounding.tolerance import guided


def floats_of(tensor: Tensor) -> Floats:
    if tensor.rows <= tensor.slice_rows:
        return decode(tensor.read_all(), tensor.type).reshape(tensor.shape)
    decoded = Tensor(tensor.shape, Type.F32, lambda rows: decode(tensor.read(rows), tensor.type).view(np.uint8))
    return in_memory(decoded).read_all().view(np.float32).reshape(tensor.shape)


def in_memory(tensor: Tensor) -> Tensor:
    """Read once, so that a tensor which is encoded as it is read is not encoded again."""
    data = np.empty((tensor.rows, tensor.nbytes // tensor.rows), np.uint8)
    parallel_map(lambda rows: np.copyto(data[rows], tensor.read(rows)), tensor.row_slices())
    return Tensor.from_bytes(tensor.shape, tensor.type, data)


def checked(model: Model) -> Model:
    """The same model, whose tensors refuse to be read if they are not finite."""

    def check(name: str, tensor: Tensor) -> Tensor:
        if tensor.type in INTEGER_TYPES:
            return tensor
        if tensor.type not in SUPPORTED:
            raise InputError(f"{model.source}: {name} has the type {tensor.type.name}, which is not supported")

        def read(rows: slice) -> Bytes:
            data = tensor.read(rows)
            if not all_finite(data, tensor.type):
                raise InputError(f"{model.source}: the tensor {name} holds NaN or infinite weights")
            return data

        return replace(tensor, read=read)

    return replace(model, tensors={name: check(name, tensor) for name, tensor in model.tensors.items()})


def widened(model: Model) -> Model:
    """A checkpoint's norms, biases and other small tensors in F32, as llama.cpp needs them."""
    tensors = {
        name: tensor if is_quantizable(name, tensor) else _recoded(name, tensor, Type.F32, None)
        for name, tensor in model.tensors.items()
    }
    return replace(model, tensors=tensors)


def with_types(model: Model, plan: Plan, keys: Mapping[str, Value], imatrix: Imatrix | None = None) -> Model:
    """The model with the planned types, and `keys` that describe them. Each slice is encoded when it is read."""
    metadata = {key: value for key, value in model.metadata.items() if not key.startswith(OF_ROUNDING)}
    metadata |= {"general.quantization_version": GGML_QUANT_VERSION, **keys}
    tensors = {
        name: _recoded(f"{model.source}: {name}", tensor, plan[name], imatrix.importance(name) if imatrix else None)
        for name, tensor in model.tensors.items()
    }
    return replace(model, metadata=metadata, tensors=tensors)


def _recoded(label: str, tensor: Tensor, type: Type, importance: Floats | None) -> Tensor:
    height = tensor.rows if importance is None else tensor.rows // len(importance)

    def read(rows: slice) -> Bytes:
        data = tensor.read(rows)
        parts = []
        for expert in range(rows.start // height, (rows.stop - 1) // height + 1):
            part = data[max(0, expert * height - rows.start) : (expert + 1) * height - rows.start]
            with blame(label, OverflowError):
                if importance is None:
                    parts.append(recode(part, tensor.type, type))
                else:
                    parts.append(guided(part, tensor.type, type, importance[expert]))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    return Tensor(tensor.shape, type, read)
