"""Gemma 2 and 3: four norms in a layer, stored less one; sliding windows; and soft caps."""

from functools import partial
from typing import Any

from ggufsmith.convertor import parts
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.family import Family, Keys, Tensors
from ggufsmith.convertor.weights.checkpoint import Checkpoint
from ggufsmith.convertor.weights.reshape import scaled

NORMS = parts.norms(
    attn_norm="input_layernorm",
    post_attention_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)


def keys(config: Config, period: int) -> Keys:
    config.require("hidden_activation", *parts.TANH_GELUS)
    keys = parts.decoder_keys(config) | {"attention.sliding_window": config.size("sliding_window")}
    stated = parts.full_attention_period(config, config.size("sliding_window_pattern", period), period)
    if stated != period:
        keys["attention.sliding_window_pattern"] = stated
    for cap in ("attn_logit_softcapping", "final_logit_softcapping"):
        if period == 2 or (cap.startswith("final") and config.get(cap)):
            keys[cap] = config.real(cap)
    return keys


def tensors(config: Config, checkpoint: Checkpoint, qk_norm: bool, wide_query_depth: int) -> Tensors:
    """No key holds the query scale, so any departure from llama.cpp's own goes into the weights."""
    count, _, size = parts.heads(config)
    if config.size("num_hidden_layers") == wide_query_depth:
        size = config.size("hidden_size") // count
    query = "attn_q_norm." if qk_norm else "attn_q."
    gain = (size / config.real("query_pre_attn_scalar")) ** 0.5
    attention = parts.attention(output_bias=False, qk_norm=qk_norm)
    for name, tensor in parts.decoder(NORMS, attention, parts.mlp())(config, checkpoint):
        if name == "output.weight" and not qk_norm:
            config.refuse("llama.cpp runs Gemma 2 only with its output tied to its embedding")
        yield name, scaled(tensor, gain if query in name else 1, plus=name.endswith("norm.weight"))


def gemma3_fields(config: Config) -> dict[str, Any]:
    """transformers 5 nests the rope settings by the kind of layer."""
    ropes = config.section("rope_parameters")
    local = ropes.section("sliding_attention")
    local.require("rope_type", "default")
    return {
        "hidden_act": None,
        "rope_parameters": ropes.get("full_attention"),
        "rope_local_base_freq": local.get("rope_theta", config.get("rope_local_base_freq", 1e4)),
    }


GEMMA2 = Family(
    model_type="gemma2",
    architecture="gemma2",
    classes=("Gemma2ForCausalLM", "Gemma2Model"),
    keys=partial(keys, period=2),
    tensors=partial(tensors, qk_norm=False, wide_query_depth=46),
    defaults={
        "vocab_size": 256000, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
        "max_position_embeddings": 8192, "sliding_window": 4096, "rms_norm_eps": 1e-6, "tie_word_embeddings": True,
        "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, "bos_token_id": 2, "eos_token_id": 1,
    },
    standard_fields=lambda config: {"hidden_act": None},
    sees_ahead=False,
)  # fmt: skip

GEMMA3 = Family(
    model_type="gemma3_text",
    architecture="gemma3",
    classes=("Gemma3ForCausalLM", "Gemma3TextModel"),
    keys=lambda config: keys(config, 6) | {"rope.freq_base_swa": config.real("rope_local_base_freq")},
    tensors=partial(tensors, qk_norm=True, wide_query_depth=62),
    defaults={
        **GEMMA2.defaults, "vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6,
        "attn_logit_softcapping": None, "final_logit_softcapping": None,
    },
    standard_fields=gemma3_fields,
    sees_ahead=False,
)  # fmt: skip

FAMILIES = (GEMMA2, GEMMA3)
