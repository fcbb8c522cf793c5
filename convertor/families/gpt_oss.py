"""gpt-oss: attention sinks, a window in every other layer, and experts with biases, published in MXFP4."""

from typing import Any

import numpy as np

from ggufsmith.convertor import parts
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.family import Family, Keys, Tensors
from ggufsmith.convertor.weights.checkpoint import Checkpoint
from ggufsmith.convertor.weights.mxfp4 import take_mxfp4
from ggufsmith.convertor.weights.reshape import alternate_rows, pick_columns, stack, transposed
from ggufsmith.core.model import Tensor

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def standard_fields(config: Config) -> dict[str, Any]:
    return {} if config.get("rope_scaling") or config.get("rope_parameters") else {"rope_parameters": _YARN}


def keys(config: Config) -> Keys:
    config.require("attention_bias", True)
    config.require("swiglu_alpha", 1.702)
    config.require("swiglu_limit", 7.0)
    if parts.full_attention_period(config, 2, 2) != 2:
        config.refuse("llama.cpp needs a window in every other layer, and layer_types has another pattern")
    return {
        **parts.decoder_keys(config),
        **parts.expert_keys(config),
        "attention.sliding_window": config.size("sliding_window"),
        "expert_feed_forward_length": config.size("intermediate_size"),
    }


def sinks(config: Config, checkpoint: Checkpoint, layer: str) -> Tensors:
    yield "attn_sinks.weight", checkpoint.take(layer + "self_attn.sinks", config.size("num_attention_heads"))


def experts(config: Config, checkpoint: Checkpoint, layer: str) -> Tensors:
    """The outputs of gate and up alternate."""
    count = parts.expert_count(config)
    width = config.size("hidden_size")
    inner = config.size("intermediate_size")
    yield from parts.linear(checkpoint, layer + "mlp.router", "ffn_gate_inp", count, width, bias=True)
    both = _matrices(checkpoint, layer + "mlp.experts.gate_up_proj", count, 2 * inner, width)
    biases = checkpoint.take(layer + "mlp.experts.gate_up_proj_bias", count, 2 * inner)
    for first, part in enumerate(("gate", "up")):
        yield f"ffn_{part}_exps.weight", alternate_rows(both, first)
        yield f"ffn_{part}_exps.bias", pick_columns(biases, np.arange(first, 2 * inner, 2))
    yield "ffn_down_exps.weight", _matrices(checkpoint, layer + "mlp.experts.down_proj", count, width, inner)
    yield "ffn_down_exps.bias", checkpoint.take(layer + "mlp.experts.down_proj_bias", count, width)


def _matrices(checkpoint: Checkpoint, name: str, count: int, rows: int, columns: int) -> Tensor:
    """As floats, they are stored transposed."""
    if f"{name}_blocks" in checkpoint:
        return take_mxfp4(checkpoint, name, count, rows, columns)
    floats = checkpoint.take(name, count, columns, rows)
    return stack([transposed(floats.matrix(e)) for e in range(count)])


GPT_OSS = Family(
    model_type="gpt_oss",
    architecture="gpt-oss",
    classes=("GptOssForCausalLM", "GptOssModel"),
    keys=keys,
    tensors=parts.decoder(parts.RENAMED_PRE_NORMS, parts.attention(), sinks, experts),
    defaults={
        "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
        "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": True,
        "max_position_embeddings": 131072, "sliding_window": 128, "rope_theta": 1.5e5, "rms_norm_eps": 1e-5,
        "num_experts": 128, "num_experts_per_tok": 4,
    },
    standard_fields=standard_fields,
    sees_ahead=False,
    needs_output=True,
)  # fmt: skip

FAMILIES = (GPT_OSS,)
