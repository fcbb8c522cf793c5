"""DeepSeek's latent attention. llama.cpp runs it with one KV head, which is the latent and the key's turning part."""

from typing import Any

from ggufsmith.convertor import parts
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.family import Difference, Keys, Tensors
from ggufsmith.convertor.rope import rope_settings
from ggufsmith.convertor.weights.checkpoint import Checkpoint
from ggufsmith.convertor.weights.reshape import stack, transposed, ungroup

_LATENT_EPSILON = 1e-6  # of the latents' norms in transformers, whatever the config has


def standard_fields(config: Config) -> dict[str, Any]:
    return {"num_key_value_heads": 1, "head_dim": config.size("qk_rope_head_dim")}


def keys(config: Config) -> Keys:
    config.require("attention_bias", False)
    config.require("rope_interleave", True)
    depth = parts.layer_count(config)
    is_lite = depth in (26, 27) or (depth == 48 and config.size("vocab_size") == 128256)
    if is_lite and config.get("q_lora_rank"):
        config.refuse(f"llama.cpp takes a model of {depth} layers to have no q_lora_rank, and this one has")
    turning = config.size("qk_rope_head_dim")
    return _yarn_keys(config) | {
        "attention.q_lora_rank": config.count("q_lora_rank"),
        "attention.kv_lora_rank": config.size("kv_lora_rank"),
        "attention.key_length": config.size("kv_lora_rank") + turning,
        "attention.value_length": config.size("kv_lora_rank"),
        "attention.key_length_mla": config.size("qk_nope_head_dim") + turning,
        "attention.value_length_mla": config.size("v_head_dim"),
    }


def _yarn_keys(config: Config) -> Keys:
    """Under any scaling, llama.cpp scales the whole of a score, never its turning part alone."""
    kind, rope = rope_settings(config)
    rope.require("rope_type", "default", "yarn")
    if kind != "yarn":
        return {}
    if not rope.get("mscale") or rope.get("mscale") != rope.get("mscale_all_dim") or rope.get("attention_factor"):
        rope.refuse(
            "llama.cpp runs this model's YaRN only with equal mscale and mscale_all_dim, and no attention_factor"
        )
    return {"rope.scaling.yarn_log_multiplier": 0.1 * rope.real("mscale_all_dim")}


def differences(config: Config) -> list[Difference]:
    if (epsilon := config.real("rms_norm_eps")) == _LATENT_EPSILON:
        return []
    return [Difference(f"llama.cpp norms the latents with an epsilon of {epsilon}, and transformers {_LATENT_EPSILON}")]


def tensors(config: Config, checkpoint: Checkpoint, layer: str) -> Tensors:
    width = config.size("hidden_size")
    heads = config.size("num_attention_heads")
    still = config.size("qk_nope_head_dim")
    turning = config.size("qk_rope_head_dim")
    value = config.size("v_head_dim")
    layer += "self_attn."
    if rank := config.count("q_lora_rank"):
        yield from parts.linear(checkpoint, layer + "q_a_proj", "attn_q_a", rank, width)
        yield "attn_q_a_norm.weight", checkpoint.take(layer + "q_a_layernorm.weight", rank)
        yield from parts.linear(checkpoint, layer + "q_b_proj", "attn_q_b", heads * (still + turning), rank)
    else:
        yield from parts.linear(checkpoint, layer + "q_proj", "attn_q", heads * (still + turning), width)

    latent = config.size("kv_lora_rank")
    yield from parts.linear(checkpoint, layer + "kv_a_proj_with_mqa", "attn_kv_a_mqa", latent + turning, width)
    yield "attn_kv_a_norm.weight", checkpoint.take(layer + "kv_a_layernorm.weight", latent)
    both = checkpoint.take(layer + "kv_b_proj.weight", heads * (still + value), latent)
    to_keys, to_values = ungroup(both, still, value)
    yield "attn_k_b.weight", stack([transposed(head) for head in to_keys])  # takes a query into the latent's space
    yield "attn_v_b.weight", stack(to_values)
    yield from parts.linear(checkpoint, layer + "o_proj", "attn_output", width, heads * value)
