"""Whole models, lazily checked or given other types."""

from dataclasses import replace

import numpy as np
from gguf import GGML_QUANT_VERSION

from ggufsmith.core.errors import InputError, blame
from ggufsmith.core.model import Bytes, Floats, Model, Tensor, Type, Value
from ggufsmith.quant.codec import SUPPORTED, all_finite, decode, recode
from ggufsmith.quant.imatrix import Imatrix
from ggufsmith.quant.presets import Plan


def floats_of(tensor: Tensor) -> Floats:
    return decode(tensor.read_all(), tensor.type).reshape(tensor.shape)


def checked(model: Model) -> Model:
    """The same model, whose tensors refuse to be read if they are not finite."""

    def check(name: str, tensor: Tensor) -> Tensor:
        if tensor.type not in SUPPORTED:
            raise InputError(f"{model.source}: {name} has the type {tensor.type.name}, which is not supported")

        def read(rows: slice) -> Bytes:
            data = tensor.read(rows)
            if not all_finite(data, tensor.type):
                raise InputError(f"{model.source}: the tensor {name} holds NaN or infinite weights")
            return data

        return replace(tensor, read=read)

    return replace(model, tensors={name: check(name, tensor) for name, tensor in model.tensors.items()})


def with_types(model: Model, plan: Plan, file_type: int, imatrix: Imatrix | None = None) -> Model:
    """The model with the planned types. Each slice is encoded when it is read."""
    metadata: dict[str, Value] = {k: v for k, v in model.metadata.items() if not k.startswith(("quantize.", "split."))}
    metadata["general.file_type"] = file_type
    metadata["general.quantization_version"] = GGML_QUANT_VERSION
    if imatrix:
        metadata |= imatrix.provenance()
    tensors = {
        name: _recoded(f"{model.source}: {name}", tensor, plan[name], imatrix.importance(name) if imatrix else None)
        for name, tensor in model.tensors.items()
    }
    return replace(model, metadata=metadata, tensors=tensors)


def _recoded(label: str, tensor: Tensor, type: Type, importance: Floats | None) -> Tensor:
    height = tensor.rows if importance is None else tensor.rows // len(importance)

    def read(rows: slice) -> Bytes:
        data, parts = tensor.read(rows), []
        for expert in range(rows.start // height, (rows.stop - 1) // height + 1):
            part = data[max(0, expert * height - rows.start) : (expert + 1) * height - rows.start]
            with blame(label, OverflowError):
                parts.append(recode(part, tensor.type, type, None if importance is None else importance[expert]))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    return Tensor(tensor.shape, type, read)
