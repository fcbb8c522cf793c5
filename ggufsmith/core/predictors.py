"""A file's multi-token prediction heads, which are its last blocks."""

from dataclasses import replace

import numpy as np

from ggufsmith.core.model import Model, layer_of

_COUNT = ".nextn_predict_layers"


def has_predictors(model: Model) -> bool:
    return any(key.endswith(_COUNT) for key in model.metadata) and bool(model.get(_COUNT, int, 0))


def without_predictors(model: Model) -> Model:
    if not has_predictors(model):
        return model
    blocks = model.get(".block_count", int)
    depth = max(0, blocks - model.get(_COUNT, int))
    metadata = {**model.metadata, model.architecture + ".block_count": depth}
    del metadata[model.architecture + _COUNT]
    for key, value in metadata.items():
        is_by_layer = key.endswith(("head_count", "head_count_kv", "feed_forward_length", "_layers", "_pattern"))
        if is_by_layer and isinstance(value, np.ndarray) and len(value) == blocks:
            metadata[key] = value[:depth]
    tensors = {name: tensor for name, tensor in model.tensors.items() if layer_of(name) < depth}
    return replace(model, metadata=metadata, tensors=tensors)
