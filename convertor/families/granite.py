"""Granite: Llama with four multipliers. GraniteMoE adds experts."""

from dataclasses import replace

from ggufsmith.convertor import parts
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.families.llama import ATTENTION, LLAMA
from ggufsmith.convertor.family import Keys

_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def keys(config: Config) -> Keys:
    return parts.decoder_keys(config) | {key: config.real(field) for key, field in _MULTIPLIERS.items()}


GRANITE = replace(
    LLAMA,
    model_type="granite",
    architecture="granite",
    classes=("GraniteForCausalLM", "GraniteModel"),
    keys=keys,
    defaults={**LLAMA.defaults, **dict.fromkeys(_MULTIPLIERS.values(), 1.0)},
)

GRANITE_MOE = replace(
    GRANITE,
    model_type="granitemoe",
    architecture="granitemoe",
    classes=("GraniteMoeForCausalLM", "GraniteMoeModel"),
    keys=lambda config: keys(config) | parts.expert_keys(config),
    tensors=parts.decoder(parts.PRE_NORMS, ATTENTION, parts.experts()),
    defaults={**GRANITE.defaults, "num_local_experts": 8, "num_experts_per_tok": 2},
)

FAMILIES = (GRANITE, GRANITE_MOE)
