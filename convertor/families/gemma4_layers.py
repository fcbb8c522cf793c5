"""How Gemma 4's layers differ from each other: in their window, their heads, and whose keys and values they use."""

from typing import Any

import numpy as np

from ggufsmith.convertor import parts
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.family import Keys
from ggufsmith.convertor.weights.checkpoint import Checkpoint
from ggufsmith.core.model import Value

_FULL = "full_attention"
_SLIDING = "sliding_attention"


def standard_fields(config: Config) -> dict[str, Any]:
    count = parts.layer_count(config)
    kinds = config.get("layer_types", [_SLIDING if (i + 1) % 6 else _FULL for i in range(count)])
    if len(kinds) != count or count < 2:
        config.refuse(f"layer_types has {len(kinds)} entries for {count} layers, and llama.cpp needs at least two")
    kinds = [*kinds[:-1], _FULL]  # transformers gives the last layer no window, whatever the config has
    inner = config.size("intermediate_size")
    return {
        "layer_types": kinds,
        "full_layer": _full_layer(config, kinds),
        "per_layer_config": None,
        "sharing_layer_size": 2 * inner if config.get("use_double_wide_mlp") else inner,
    }


def _full_layer(config: Config, kinds: list[str]) -> dict[str, int]:
    """The heads of a layer without a window. Newer configs list them for each such layer."""
    usual = {key: config.size(key) for key in ("head_dim", "num_key_value_heads")}
    if config.get("per_layer_config") is None:
        full = usual | {"head_dim": config.size("global_head_dim", 512)}
        if config.get("attention_k_eq_v"):
            full["num_key_value_heads"] = config.size("num_global_key_value_heads", usual["num_key_value_heads"])
        return full
    listed = {int(index): fields for index, fields in config.section("per_layer_config").values.items()}
    each: list[dict[str, int]] = [usual | listed.get(index, {}) for index in range(len(kinds))]
    if each[-1].keys() != usual.keys() or each != [each[-1] if kind == _FULL else usual for kind in kinds]:
        config.refuse("llama.cpp follows per_layer_config only where it gives every full layer the same heads")
    return each[-1]


def _first_shared(config: Config) -> int:
    """From this layer on, each uses the keys and values of the last earlier layer of its kind."""
    return parts.layer_count(config) - config.count("num_kv_shared_layers")


def layer_fields(config: Config, index: int) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if config.get("layer_types")[index] == _FULL:
        fields |= config.get("full_layer")
        if config.get("attention_k_eq_v"):
            fields["qkv_parts"] = "qk"
    if index >= _first_shared(config):
        fields["qkv_parts"] = "q"
        fields["intermediate_size"] = config.size("sharing_layer_size")
    return fields


def keys(config: Config) -> Keys:
    kinds = config.get("layer_types")
    first = _first_shared(config)
    if first < len(kinds) and (first < 2 or kinds[first - 2 : first] != [_SLIDING, _FULL]):
        config.refuse("llama.cpp needs a sliding layer and then a full one just before the num_kv_shared_layers")
    each = [config.changed(layer_fields(config, index)) for index in range(len(kinds))]
    full_size = parts.heads(each[-1])[2]
    return {
        "feed_forward_length": _one_or_each([layer.size("intermediate_size") for layer in each]),
        "attention.head_count_kv": _one_or_each([parts.heads(layer)[1] for layer in each]),
        "attention.key_length": full_size,
        "attention.value_length": full_size,
        "rope.dimension_count": full_size,
        "attention.sliding_window_pattern": np.array([kind == _SLIDING for kind in kinds]),
        "attention.shared_kv_layers": config.count("num_kv_shared_layers"),
    }


def _one_or_each(sizes: list[int]) -> Value:
    return sizes[0] if len(set(sizes)) == 1 else np.array(sizes).astype(np.int32)


def drop_unused(config: Config, checkpoint: Checkpoint) -> None:
    shared = range(_first_shared(config), parts.layer_count(config))
    names = tuple(f"layers.{i}.self_attn.{name}." for i in shared for name in ("k_proj", "k_norm", "v_proj"))
    checkpoint.drop(names, "this layer uses an earlier layer's keys and values")
