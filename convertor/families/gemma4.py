"""Gemma 4: wider heads in its full layers, and by its size shared KV, embeddings for each layer, or experts."""

from dataclasses import replace
from typing import Any

import numpy as np

from ggufsmith.convertor import parts
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.families import gemma4_layers as layers
from ggufsmith.convertor.families.gemma import NORMS
from ggufsmith.convertor.family import Family, Keys, Tensors
from ggufsmith.convertor.weights.checkpoint import Checkpoint
from ggufsmith.convertor.weights.reshape import concatenate, stack
from ggufsmith.core.model import Tensor

_EXTRA_WIDTH = "hidden_size_per_layer_input"
_STILL = 1e30  # a divisor that keeps a pair from turning


def standard_fields(config: Config) -> dict[str, Any]:
    """The model's own fields become those of a layer with a window."""
    config.require("rope_scaling", None)
    ropes = config.section("rope_parameters")
    ropes.section("sliding_attention").require("rope_type", "default")
    ropes.section("full_attention").require("rope_type", "proportional", "default")
    return layers.standard_fields(config) | {
        "hidden_act": None,
        "num_local_experts": config.get("num_experts"),
        "num_experts_per_tok": config.get("top_k_experts"),
        "moe_intermediate_size": config.get("moe_intermediate_size", config.get("expert_intermediate_size")),
        "use_bidirectional_attention": config.get("use_bidirectional_attention") == "all",  # or else only images
        "full_rope": ropes.get("full_attention", {"rope_type": "proportional", "partial_rotary_factor": 0.25}),
        "full_theta": ropes.section("full_attention").real("rope_theta", config.get("rope_theta")),
        "rope_parameters": ropes.get("sliding_attention"),
        "rope_theta": None,
        "stated_theta": None,
        "partial_rotary_factor": None,
    }


def keys(config: Config) -> Keys:
    config.require("hidden_activation", *parts.TANH_GELUS)
    config.require("attention_bias", False)
    keys = parts.decoder_keys(config)
    keys |= {f"{key}_swa": keys[key] for key in keys if key.startswith(("rope.", "attention.key", "attention.value"))}
    if config.get("enable_moe_block"):
        keys |= parts.expert_keys(config) | {"expert_feed_forward_length": config.size("moe_intermediate_size")}
    cap = "final_logit_softcapping"
    return {
        **keys,
        **layers.keys(config),
        "rope.freq_base": config.real("full_theta"),
        "attention.sliding_window": config.size("sliding_window"),
        "embedding_length_per_layer_input": config.count(_EXTRA_WIDTH),
        cap: config.real(cap) if config.get(cap) else 0.0,  # without the key, llama.cpp caps at 30
    }


def rope_divisors(config: Config) -> Tensor:
    """Proportional rope spaces its frequencies over the whole head, and turns only the fastest pairs."""
    rope = config.section("full_rope")
    size = config.section("full_layer").size("head_dim")
    divisors = np.ones(size // 2)
    if rope.get("rope_type") == "proportional":
        divisors *= rope.real("factor", 1.0)
        divisors[int(rope.real("partial_rotary_factor", 1.0) * size // 2) :] = _STILL
    return Tensor.from_floats(divisors)


def experts(config: Config, checkpoint: Checkpoint, layer: str) -> Tensors:
    count = parts.expert_count(config)
    width = config.size("hidden_size")
    yield from parts.linear(checkpoint, layer + "router.proj", "ffn_gate_inp", count, width)
    yield "ffn_gate_inp.scale", checkpoint.take(layer + "router.scale", width)
    matrices = parts.expert_matrices(config, checkpoint, (layer,), config.size("moe_intermediate_size"))
    pairs = zip(matrices["gate"], matrices["up"], strict=True)
    yield "ffn_gate_up_exps.weight", stack([concatenate(pair) for pair in pairs])
    yield "ffn_down_exps.weight", stack(matrices["down"])
    yield "ffn_down_exps.scale", checkpoint.take(layer + "router.per_expert_scale", count)


def layer_input(config: Config, checkpoint: Checkpoint, layer: str) -> Tensors:
    width = config.size("hidden_size")
    extra = config.size(_EXTRA_WIDTH)
    yield from parts.linear(checkpoint, layer + "per_layer_input_gate", "inp_gate", extra, width)
    yield from parts.linear(checkpoint, layer + "per_layer_projection", "proj", width, extra)
    yield "post_norm.weight", checkpoint.take(layer + "post_per_layer_input_norm.weight", width)


def layer_scale(config: Config, checkpoint: Checkpoint, layer: str) -> Tensors:
    yield "layer_output_scale.weight", checkpoint.take(layer + "layer_scalar", 1)


_BRANCH_NORMS = parts.norms(
    post_ffw_norm_1="post_feedforward_layernorm_1",
    pre_ffw_norm_2="pre_feedforward_layernorm_2",
    post_ffw_norm_2="post_feedforward_layernorm_2",
)
_DECODER = parts.decoder(
    NORMS,
    parts.attention(qk_norm=True),
    parts.mlp(),
    parts.when("enable_moe_block", _BRANCH_NORMS, experts),
    parts.when(_EXTRA_WIDTH, layer_input),
    layer_scale,
    fields=layers.layer_fields,
)


def tensors(config: Config, checkpoint: Checkpoint) -> Tensors:
    yield "rope_freqs.weight", rope_divisors(config)
    if extra := config.count(_EXTRA_WIDTH):
        total = extra * parts.layer_count(config)
        rows = config.size("vocab_size")
        yield from parts.linear(checkpoint, "embed_tokens_per_layer", "per_layer_token_embd", rows, total)
        width = config.size("hidden_size")
        yield from parts.linear(checkpoint, "per_layer_model_projection", "per_layer_model_proj", total, width)
        yield "per_layer_proj_norm.weight", checkpoint.take("per_layer_projection_norm.weight", extra)
    layers.drop_unused(config, checkpoint)
    yield from _DECODER(config, checkpoint)


_COMMON = {
    "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "rope_theta": 1e6, "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True, "bos_token_id": 2, "eos_token_id": 1,
}  # fmt: skip

GEMMA4 = Family(
    model_type="gemma4_text",
    architecture="gemma4",
    classes=("Gemma4ForCausalLM", "Gemma4TextModel"),
    keys=keys,
    tensors=tensors,
    defaults={**_COMMON, "max_position_embeddings": 131072, "sliding_window": 512, _EXTRA_WIDTH: 256},
    prefixes=("model.", "language_model."),
    standard_fields=standard_fields,
    sees_ahead=False,
)

GEMMA4_UNIFIED = replace(
    GEMMA4,
    model_type="gemma4_unified_text",
    classes=("Gemma4UnifiedForCausalLM", "Gemma4UnifiedTextModel"),
    defaults={**_COMMON, "max_position_embeddings": 262144, "sliding_window": 1024},
    standard_fields=lambda config: standard_fields(config) | {_EXTRA_WIDTH: 0, "enable_moe_block": False},
)

FAMILIES = (GEMMA4, GEMMA4_UNIFIED)
