"""Qwen3-Next, and Qwen3.5 and its successors: a delta net in most layers, gated attention in the rest."""

from dataclasses import replace
from functools import partial
from typing import Any

from ggufsmith.convertor import delta_net, parts, prediction
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.families.qwen import STILL_PAIRS, WITH_SHARED_EXPERT, shared_expert_keys
from ggufsmith.convertor.family import Difference, Family, Keys, Tensors
from ggufsmith.convertor.rope import rope_settings, section_keys
from ggufsmith.convertor.weights.checkpoint import Checkpoint
from ggufsmith.convertor.weights.reshape import scaled

_SECTIONS = [11, 11, 10]
_ATTENTION = parts.attention(qk_norm=True, gated=True)
_MTP_JOINT = prediction.joint("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")


def standard_fields(config: Config) -> dict[str, Any]:
    return {
        "full_attention_interval": parts.full_attention_period(config, config.size("full_attention_interval", 4), 4),
        "claims_mtp": bool(config.get("mtp_num_hidden_layers")),
    }


def hybrid_keys(config: Config) -> Keys:
    config.require("attention_bias", False)
    config.require("attn_output_gate", True)
    keys = parts.decoder_keys(config, partial_rope=True) | delta_net.keys(config)
    return keys | {"full_attention_interval": config.size("full_attention_interval")}


def dense_keys(config: Config) -> Keys:
    return hybrid_keys(config) | section_keys(config, parts.heads(config)[2], _SECTIONS)


def moe_keys(config: Config) -> Keys:
    """It has no dense layer, and so no size for one."""
    keys = dense_keys(config.changed({"intermediate_size": 1})) | shared_expert_keys(config, renormalises=True)
    del keys["feed_forward_length"]
    return keys


def still_pairs(config: Config) -> list[Difference]:
    sections = rope_settings(config)[1].get("mrope_section", _SECTIONS)
    in_turn = [len(range(axis, sum(sections), 3)) for axis in range(3)]
    return [] if sections == in_turn else [STILL_PAIRS]


def tensors(config: Config, checkpoint: Checkpoint, delta: parts.Part, feed_forward: tuple[parts.Part, ...]) -> Tensors:
    """Every norm but the delta net's is stored less one."""
    period = config.size("full_attention_interval")
    layer = (parts.RENAMED_PRE_NORMS, parts.when("is_linear", delta, otherwise=_ATTENTION), *feed_forward)
    trunk = parts.decoder(*layer, fields=lambda config, index: {"is_linear": (index + 1) % period != 0})
    found = list(trunk(config, checkpoint))
    found += prediction.head(config, checkpoint, "mtp.layers.0.", layer)
    found += prediction.head(config, checkpoint, "mtp.", [_MTP_JOINT])
    for name, tensor in found:
        yield name, scaled(tensor, plus=name.endswith("norm.weight") and ".ssm_" not in name)


_COMMON = {
    "vocab_size": 248320, "num_attention_heads": 16, "head_dim": 256, "partial_rotary_factor": 0.25,
    "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
}  # fmt: skip

QWEN3_5 = Family(
    model_type="qwen3_5_text",
    architecture="qwen35",
    classes=("Qwen3_5ForCausalLM", "Qwen3_5TextModel"),
    keys=dense_keys,
    tensors=partial(tensors, delta=delta_net.tiled, feed_forward=(parts.mlp(),)),
    defaults={
        **_COMMON, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32, "num_key_value_heads": 4,
    },
    prefixes=("model.", "language_model."),  # transformers saves the text model alone under its wrapper's names
    standard_fields=standard_fields,
    layer_types=("full_attention", "linear_attention"),
    mtp_prefix=lambda config: "mtp.",
    dropped={r"visual\..*": "not for text"},
    differences=still_pairs,
    sees_ahead=False,
)  # fmt: skip

QWEN3_5_MOE = replace(
    QWEN3_5,
    model_type="qwen3_5_moe_text",
    architecture="qwen35moe",
    classes=("Qwen3_5MoeForCausalLM", "Qwen3_5MoeTextModel"),
    keys=moe_keys,
    tensors=partial(tensors, delta=delta_net.tiled, feed_forward=WITH_SHARED_EXPERT),
    defaults={
        **_COMMON, "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256,
        "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    },
)  # fmt: skip

QWEN3_NEXT = replace(
    QWEN3_5,
    model_type="qwen3_next",
    architecture="qwen3next",
    classes=("Qwen3NextForCausalLM", "Qwen3NextModel"),
    keys=lambda config: hybrid_keys(config) | shared_expert_keys(config, renormalises=True),
    tensors=partial(tensors, delta=delta_net.grouped, feed_forward=WITH_SHARED_EXPERT),
    defaults={
        **QWEN3_5_MOE.defaults, "vocab_size": 151936, "intermediate_size": 5632, "num_hidden_layers": 48,
        "num_experts": 512, "num_experts_per_tok": 10,
    },
    mtp_loads=False,
    differences=lambda config: [],
)  # fmt: skip

FAMILIES = (QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT)
