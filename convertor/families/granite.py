"""Granite: Llama with four multipliers. GraniteMoE adds experts."""

from dataclasses import replace
from functools import partial

from ggufsmith.convertor.checkpoint import Checkpoint
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.families import llama
from ggufsmith.convertor.family import Keys, Tensors
from ggufsmith.convertor.reshape import stack

_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def keys(config: Config) -> Keys:
    return llama.keys(config) | {key: config.real(field) for key, field in _MULTIPLIERS.items()}


def moe_keys(config: Config) -> Keys:
    count, used = config.size("num_local_experts"), config.size("num_experts_per_tok")
    if used > count:
        config.refuse(f"num_experts_per_tok is {used}, of only {count} experts")
    return keys(config) | {"expert_count": count, "expert_used_count": used}


def experts(config: Config, checkpoint: Checkpoint, layer: str) -> Tensors:
    count, width, inner = map(config.size, ("num_local_experts", "hidden_size", "intermediate_size"))

    def name(*spellings: str) -> str:
        return checkpoint.first_of(*(f"{layer}block_sparse_moe.{spelling}" for spelling in spellings))

    yield "ffn_gate_inp.weight", checkpoint.take(name("router.layer.weight", "router.weight"), count, width)
    fused = checkpoint.take(name("input_linear.weight", "experts.gate_up_proj"), count, 2 * inner, width)
    for half, part in enumerate(("gate", "up")):
        yield f"ffn_{part}_exps.weight", stack([fused.select_rows((2 * e + half) * inner, inner) for e in range(count)])
    yield (
        "ffn_down_exps.weight",
        checkpoint.take(name("output_linear.weight", "experts.down_proj"), count, width, inner),
    )


GRANITE = replace(
    llama.LLAMA,
    model_type="granite",
    architecture="granite",
    classes=("GraniteForCausalLM", "GraniteModel"),
    defaults={**llama.LLAMA.defaults, **dict.fromkeys(_MULTIPLIERS.values(), 1.0)},
    keys=keys,
)

GRANITE_MOE = replace(
    GRANITE,
    model_type="granitemoe",
    architecture="granitemoe",
    classes=("GraniteMoeForCausalLM", "GraniteMoeModel"),
    defaults={**GRANITE.defaults, "num_local_experts": 8, "num_experts_per_tok": 2},
    keys=moe_keys,
    tensors=partial(llama.tensors, feed_forward=experts),
)
