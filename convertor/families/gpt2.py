"""GPT-2: learned positions, layer norms, biases everywhere, and matrices stored transposed."""

import logging

from ggufsmith.convertor.checkpoint import Checkpoint
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.family import Family, Keys, Tensors, embeddings

log = logging.getLogger(__name__)


def _inner(config: Config) -> int:
    return config.size("n_inner", 4 * config.size("n_embd"))


def keys(config: Config) -> Keys:
    config.require("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu")
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    if config.get("activation_function") == "gelu":
        log.warning("%s: llama.cpp runs this model's exact GELU in its tanh form", config.source)
    return {
        "block_count": config.size("n_layer"),
        "context_length": config.size("n_positions"),
        "embedding_length": config.size("n_embd"),
        "feed_forward_length": _inner(config),
        "attention.head_count": config.size("n_head"),
        "attention.layer_norm_epsilon": config.real("layer_norm_epsilon"),
    }


def tensors(config: Config, checkpoint: Checkpoint) -> Tensors:
    width, inner = config.size("n_embd"), _inner(config)

    def norm(source: str, target: str) -> Tensors:
        for part in ("weight", "bias"):
            yield f"{target}.{part}", checkpoint.take(f"{source}.{part}", width)

    def linear(source: str, target: str, rows: int, columns: int) -> Tensors:
        yield f"{target}.weight", checkpoint.take_transposed(f"{source}.weight", rows, columns)
        yield f"{target}.bias", checkpoint.take(f"{source}.bias", rows)

    yield from embeddings(config, checkpoint, "wte.weight", width)
    yield "position_embd.weight", checkpoint.take("wpe.weight", config.size("n_positions"), width)
    for index in range(config.size("n_layer")):
        layer, block = f"h.{index}.", f"blk.{index}."
        yield from norm(layer + "ln_1", block + "attn_norm")
        yield from linear(layer + "attn.c_attn", block + "attn_qkv", 3 * width, width)
        yield from linear(layer + "attn.c_proj", block + "attn_output", width, width)
        yield from norm(layer + "ln_2", block + "ffn_norm")
        yield from linear(layer + "mlp.c_fc", block + "ffn_up", inner, width)
        yield from linear(layer + "mlp.c_proj", block + "ffn_down", width, inner)
    yield from norm("ln_f", "output_norm")


GPT2 = Family(
    model_type="gpt2",
    architecture="gpt2",
    classes=("GPT2LMHeadModel", "GPT2Model"),
    prefix="transformer.",
    defaults={
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
        "bos_token_id": 50256,
        "eos_token_id": 50256,
    },
    keys=keys,
    tensors=tensors,
    dropped={r"h\.\d+\.attn\.(bias|masked_bias)": "the causal mask is a buffer, not a weight"},
)
