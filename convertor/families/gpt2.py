"""GPT-2: learned positions, layer norms, biases everywhere, and matrices stored transposed."""

from functools import partial
from typing import Any

from ggufsmith.convertor import parts
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.family import Family, Keys, Tensors
from ggufsmith.convertor.weights.checkpoint import Checkpoint
from ggufsmith.convertor.weights.reshape import transposed


def standard_fields(config: Config) -> dict[str, Any]:
    return {
        "hidden_size": config.size("n_embd"),
        "intermediate_size": config.size("n_inner", 4 * config.size("n_embd")),
        "num_hidden_layers": config.size("n_layer"),
        "num_attention_heads": config.size("n_head"),
        "max_position_embeddings": config.size("n_positions"),
    }


def keys(config: Config) -> Keys:
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    return parts.size_keys(config) | {"attention.layer_norm_epsilon": config.real("layer_norm_epsilon")}


def block(config: Config, checkpoint: Checkpoint, layer: str) -> Tensors:
    width = config.size("hidden_size")
    inner = config.size("intermediate_size")
    yield from parts.layer_norm(config, checkpoint, layer + "ln_1", "attn_norm")
    yield from parts.layer_norm(config, checkpoint, layer + "ln_2", "ffn_norm")
    for source, target, rows, columns in (
        ("attn.c_attn", "attn_qkv", 3 * width, width),
        ("attn.c_proj", "attn_output", width, width),
        ("mlp.c_fc", "ffn_up", inner, width),
        ("mlp.c_proj", "ffn_down", width, inner),
    ):
        yield f"{target}.weight", transposed(checkpoint.take(f"{layer}{source}.weight", columns, rows))
        yield f"{target}.bias", checkpoint.take(f"{layer}{source}.bias", rows)


def tensors(config: Config, checkpoint: Checkpoint) -> Tensors:
    yield from parts.embeddings(config, checkpoint, "wte.weight")
    yield "position_embd.weight", checkpoint.take("wpe.weight", config.size("n_positions"), config.size("n_embd"))
    yield from parts.layers(config, checkpoint, "h", [block])
    yield from parts.layer_norm(config, checkpoint, "ln_f", "output_norm")


GPT2 = Family(
    model_type="gpt2",
    architecture="gpt2",
    classes=("GPT2LMHeadModel", "GPT2Model"),
    keys=keys,
    tensors=tensors,
    defaults={
        "vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12,
        "layer_norm_epsilon": 1e-5, "activation_function": "gelu_new", "tie_word_embeddings": True,
        "bos_token_id": 50256, "eos_token_id": 50256,
    },
    prefixes=("transformer.",),
    embedding="wte.weight",
    standard_fields=standard_fields,
    dropped={r"h\.\d+\.attn\.(bias|masked_bias)": "the causal mask is a buffer, not a weight"},
    differences=partial(parts.tanh_gelu, key="activation_function"),
)  # fmt: skip

FAMILIES = (GPT2,)
