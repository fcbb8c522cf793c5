"""Llama, and Mistral and Mixtral, which llama.cpp runs as Llama."""

from dataclasses import replace

from ggufsmith.convertor import parts
from ggufsmith.convertor.family import Family

ATTENTION = parts.attention(permute=True)

LLAMA = Family(
    model_type="llama",
    architecture="llama",
    classes=("LlamaForCausalLM", "LlamaModel"),
    keys=parts.decoder_keys,
    tensors=parts.decoder(parts.PRE_NORMS, ATTENTION, parts.mlp(biased=True)),
    defaults=parts.LLAMA_DEFAULTS | parts.LLAMA_IDS,
)

_MISTRAL_DEFAULTS = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
MISTRAL = replace(
    LLAMA,
    model_type="mistral",
    classes=("MistralForCausalLM", "MistralModel"),
    defaults={**LLAMA.defaults, **_MISTRAL_DEFAULTS, "sliding_window": 4096},
    differences=parts.ignored_window,
)

_MIXTRAL_DEFAULTS = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2}
MIXTRAL = replace(
    MISTRAL,
    model_type="mixtral",
    classes=("MixtralForCausalLM", "MixtralModel"),
    keys=lambda config: parts.decoder_keys(config) | parts.expert_keys(config),
    tensors=parts.decoder(parts.PRE_NORMS, ATTENTION, parts.experts()),
    defaults={**LLAMA.defaults, **_MISTRAL_DEFAULTS, **_MIXTRAL_DEFAULTS},
)

FAMILIES = (LLAMA, MISTRAL, MIXTRAL)
