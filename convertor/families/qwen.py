"""Qwen2, with biases on Q, K and V; Qwen3, with norms on Q and K; and their forms with experts."""

from dataclasses import replace
from functools import partial

from ggufsmith.convertor import parts
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.family import Difference, Family, Keys, Tensors
from ggufsmith.convertor.rope import section_keys
from ggufsmith.convertor.weights.checkpoint import Checkpoint
from ggufsmith.convertor.weights.reshape import (
    reshaped,
)


def routing_keys(config: Config, renormalises: bool) -> Keys:
    config.require("decoder_sparse_step", 1)
    config.require("mlp_only_layers", [])
    config.require("norm_topk_prob", renormalises)
    return parts.expert_keys(config) | {"expert_feed_forward_length": config.size("moe_intermediate_size")}


def shared_expert_keys(config: Config, renormalises: bool) -> Keys:
    return routing_keys(config, renormalises) | {"expert_shared_feed_forward_length": config.size(_SHARED_SIZE)}


def shared_gate(config: Config, checkpoint: Checkpoint, layer: str) -> Tensors:
    width = config.size("hidden_size")
    yield (
        "ffn_gate_inp_shexp.weight",
        reshaped(checkpoint.take(layer + "mlp.shared_expert_gate.weight", 1, width), width),
    )


def qwen3_vl_keys(config: Config) -> Keys:
    deepstack = config.section("vision_config").get("deepstack_visual_indexes", [8, 16, 24])
    keys = parts.decoder_keys(config) | section_keys(config, parts.heads(config)[2], [24, 20, 20])
    return keys | {"n_deepstack_layers": len(deepstack)}


_QWEN3_VL = {"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "head_dim": 128}
_QWEN3_VL |= {"max_position_embeddings": 128000}
_SHARED_SIZE = "shared_expert_intermediate_size"
_SHARED = parts.mlp(module="mlp.shared_expert", suffix="_shexp", size=_SHARED_SIZE)
_EXPERTS = parts.experts("moe_intermediate_size")
_BIASED = parts.attention(output_bias=False)
_NORMED = parts.attention(output_bias=False, qk_norm=True)
WITH_SHARED_EXPERT = (_EXPERTS, _SHARED, shared_gate)
STILL_PAIRS = Difference("llama.cpp does not turn the slowest few pairs of its interleaved rope")
_COMMON = {**parts.LLAMA_DEFAULTS, "vocab_size": 151936, "max_position_embeddings": 32768, "use_sliding_window": False}
_MOE = {**_COMMON, "hidden_size": 2048, "num_hidden_layers": 24, "norm_topk_prob": False}

QWEN2 = Family(
    model_type="qwen2",
    architecture="qwen2",
    classes=("Qwen2ForCausalLM", "Qwen2Model"),
    keys=partial(parts.decoder_keys, square=True),
    tensors=parts.decoder(parts.PRE_NORMS, _BIASED, parts.mlp()),
    defaults={**_COMMON, "intermediate_size": 22016, "num_key_value_heads": 32},
    standard_fields=lambda config: {"attention_bias": config.get("qkv_bias", True)},
    differences=parts.ignored_window,
)

QWEN2_MOE = replace(
    QWEN2,
    model_type="qwen2_moe",
    architecture="qwen2moe",
    classes=("Qwen2MoeForCausalLM", "Qwen2MoeModel"),
    keys=lambda config: QWEN2.keys(config) | shared_expert_keys(config, renormalises=False),
    tensors=parts.decoder(parts.PRE_NORMS, _BIASED, *WITH_SHARED_EXPERT),
    needs_output=True,
    defaults={
        **_MOE, "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 16,
        "moe_intermediate_size": 1408, _SHARED_SIZE: 5632, "num_experts": 60, "num_experts_per_tok": 4,
    },
)  # fmt: skip

QWEN3 = Family(
    model_type="qwen3",
    architecture="qwen3",
    classes=("Qwen3ForCausalLM", "Qwen3Model", "Qwen3ForSequenceClassification"),
    keys=parts.decoder_keys,
    tensors=parts.decoder(parts.PRE_NORMS, _NORMED, parts.mlp()),
    defaults={**QWEN2.defaults, "head_dim": 128},
    differences=parts.ignored_window,
)

QWEN3_MOE = replace(
    QWEN3,
    model_type="qwen3_moe",
    architecture="qwen3moe",
    classes=("Qwen3MoeForCausalLM", "Qwen3MoeModel"),
    keys=lambda config: QWEN3.keys(config) | routing_keys(config, renormalises=True),
    tensors=parts.decoder(parts.PRE_NORMS, _NORMED, _EXPERTS),
    defaults={
        **_MOE, "intermediate_size": 6144, "num_key_value_heads": 4,
        "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8,
    },
)  # fmt: skip

QWEN2_VL = replace(
    QWEN2,
    model_type="qwen2_vl_text",
    architecture="qwen2vl",
    classes=(),
    keys=lambda config: QWEN2.keys(config) | section_keys(config, parts.heads(config)[2], [16, 24, 24]),
    defaults={
        **QWEN2.defaults, "vocab_size": 152064, "hidden_size": 8192, "intermediate_size": 29568, "rms_norm_eps": 1e-5,
        "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8, "rope_theta": 1e6,
    },
)  # fmt: skip

QWEN3_VL = replace(
    QWEN3,
    model_type="qwen3_vl_text",
    architecture="qwen3vl",
    classes=(),
    keys=qwen3_vl_keys,
    defaults={**parts.LLAMA_DEFAULTS, **_QWEN3_VL, "rope_theta": 5e5},
    differences=lambda config: [STILL_PAIRS],
)

FAMILIES = (QWEN2, QWEN2_MOE, QWEN3, QWEN3_MOE, QWEN2_VL, QWEN3_VL)
