"""Phi-3: fused Q, K and V, fused gate and up, and LongRoPE."""

from functools import partial

from ggufsmith.convertor import parts
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.family import Family, Tensors
from ggufsmith.convertor.weights.checkpoint import Checkpoint


def attention(config: Config, checkpoint: Checkpoint, layer: str) -> Tensors:
    (count, kv_count, size) = parts.heads(config)
    width = config.size("hidden_size")
    yield from parts.linear(checkpoint, layer + "self_attn.qkv_proj", "attn_qkv", (count + 2 * kv_count) * size, width)
    yield from parts.linear(checkpoint, layer + "self_attn.o_proj", "attn_output", width, count * size)


PHI3 = Family(
    model_type="phi3",
    architecture="phi3",
    classes=("Phi3ForCausalLM", "Phi3Model"),
    keys=partial(parts.decoder_keys, partial_rope=True, square=True),
    tensors=parts.decoder(parts.PRE_NORMS, attention, parts.mlp("gate_up_proj", "down_proj")),
    defaults={
        **parts.LLAMA_DEFAULTS, "vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192,
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
        "bos_token_id": 1, "eos_token_id": 32000,
    },
    differences=parts.ignored_window,
)  # fmt: skip

FAMILIES = (PHI3,)
