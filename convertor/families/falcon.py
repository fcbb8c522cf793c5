"""Falcon: attention and the feed-forward branch side by side, after one norm (7B) or two (40B)."""

from dataclasses import replace
from functools import partial
from typing import Any

from ggufsmith.convertor import parts
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.family import Family, Keys, Tensors
from ggufsmith.convertor.rope import rope_keys
from ggufsmith.convertor.weights.checkpoint import Checkpoint
from ggufsmith.convertor.weights.reshape import (
    concatenate,
    ungroup_qkv,
)


def standard_fields(config: Config) -> dict[str, Any]:
    """Also reads the older RW configs, where `n_head_kv` marks the 40B layout."""
    width = config.size("n_embed", config.get("hidden_size"))
    count = config.size("n_head", config.get("num_attention_heads"))
    grouped = config.get("new_decoder_architecture") or config.get("n_head_kv") is not None
    kv_count = (
        config.get("n_head_kv", config.get("num_kv_heads")) if grouped else 1 if config.get("multi_query") else count
    )
    return {
        "hidden_size": width,
        "intermediate_size": config.size("ffn_hidden_size", 4 * width),
        "num_hidden_layers": config.size("n_layer", config.get("num_hidden_layers")),
        "num_attention_heads": count,
        "num_key_value_heads": kv_count,
        "head_dim": None,
        "two_norms": grouped and config.get("num_ln_in_parallel_attn", 2) == 2,
    }


def keys(config: Config) -> Keys:
    for key, value in (("alibi", False), ("bias", False), ("parallel_attn", True)):
        config.require(key, value)
    _, kv_count, size = parts.heads(config)
    return parts.size_keys(config) | {
        "attention.head_count_kv": kv_count,
        "attention.layer_norm_epsilon": config.real("layer_norm_epsilon"),
        **rope_keys(config, size),
    }


def block(config: Config, checkpoint: Checkpoint, layer: str) -> Tensors:
    (count, kv_count, size) = parts.heads(config)
    width = config.size("hidden_size")
    norms = (
        {"attn_norm": "ln_mlp", "attn_norm_2": "ln_attn"}
        if config.get("two_norms")
        else {"attn_norm": "input_layernorm"}
    )
    for target, source in norms.items():
        yield from parts.layer_norm(config, checkpoint, layer + source, target)
    grouped = checkpoint.take(layer + "self_attention.query_key_value.weight", (count + 2 * kv_count) * size, width)
    yield "attn_qkv.weight", concatenate(ungroup_qkv(grouped, kv_count, size))
    yield from parts.linear(checkpoint, layer + "self_attention.dense", "attn_output", width, width)
    inner = config.size("intermediate_size")
    yield from parts.linear(checkpoint, layer + "mlp.dense_h_to_4h", "ffn_up", inner, width)
    yield from parts.linear(checkpoint, layer + "mlp.dense_4h_to_h", "ffn_down", width, inner)


def tensors(config: Config, checkpoint: Checkpoint) -> Tensors:
    yield from parts.embeddings(config, checkpoint, "word_embeddings.weight")
    yield from parts.layers(config, checkpoint, "h", [block])
    yield from parts.layer_norm(config, checkpoint, "ln_f", "output_norm")


FALCON = Family(
    model_type="falcon",
    architecture="falcon",
    classes=("FalconForCausalLM", "FalconModel", "RWForCausalLM"),
    keys=keys,
    tensors=tensors,
    defaults={
        "vocab_size": 65024, "hidden_size": 4544, "num_hidden_layers": 32, "num_attention_heads": 71,
        "multi_query": True, "max_position_embeddings": 2048, "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True, "bos_token_id": 11, "eos_token_id": 11,
    },
    prefixes=("transformer.",),
    embedding="word_embeddings.weight",
    standard_fields=standard_fields,
    differences=partial(parts.tanh_gelu, key="activation"),
)  # fmt: skip

FAMILIES = (FALCON, *(replace(FALCON, model_type=older) for older in ("RefinedWeb", "RefinedWebModel")))
