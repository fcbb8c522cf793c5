"""InternLM, which is Llama with attention biases, and InternLM2, which groups Q, K and V by KV head."""

from dataclasses import replace
from functools import partial
from typing import Any

from ggufsmith.convertor import parts
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.families.llama import LLAMA
from ggufsmith.convertor.family import Family, Tensors
from ggufsmith.convertor.weights.checkpoint import Checkpoint
from ggufsmith.convertor.weights.reshape import (
    pair_rope_halves,
    ungroup_qkv,
)


def first_fields(config: Config) -> dict[str, Any]:
    rotary = config.section("rotary")
    scaling = {"type": "dynamic"} if rotary.get("type") == "dynamic" else config.get("rope_scaling")
    return {
        "attention_bias": config.get("bias"),
        "rope_theta": rotary.get("base", config.get("rope_theta")),
        "rope_scaling": scaling,
    }


def attention(config: Config, checkpoint: Checkpoint, layer: str) -> Tensors:
    config.require("bias", False)
    (count, kv_count, size) = parts.heads(config)
    width = config.size("hidden_size")
    grouped = checkpoint.take(layer + "attention.wqkv.weight", (count + 2 * kv_count) * size, width)
    for part, tensor in zip("qkv", ungroup_qkv(grouped, kv_count, size), strict=True):
        yield f"attn_{part}.weight", tensor if part == "v" else pair_rope_halves(tensor, size)
    yield from parts.linear(checkpoint, layer + "attention.wo", "attn_output", width, width)


INTERNLM = replace(
    LLAMA,
    model_type="internlm",
    classes=("InternLMForCausalLM",),
    defaults={**LLAMA.defaults, "vocab_size": 103168, "bias": True},
    standard_fields=first_fields,
)

_SECOND = parts.decoder(
    parts.norms(attn_norm="attention_norm", ffn_norm="ffn_norm"),
    attention,
    parts.mlp("w1", "w3", "w2", module="feed_forward"),
    embedding="tok_embeddings.weight",
    head="output.weight",
)
INTERNLM2 = Family(
    model_type="internlm2",
    architecture="internlm2",
    classes=("InternLM2ForCausalLM",),
    keys=partial(parts.decoder_keys, square=True),
    tensors=_SECOND,
    needs_output=True,
    defaults=INTERNLM.defaults,
    embedding="tok_embeddings.weight",
)

FAMILIES = (INTERNLM, INTERNLM2)
