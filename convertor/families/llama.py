"""Llama, and the layout that other families borrow from it."""

from collections.abc import Callable

from ggufsmith.convertor.checkpoint import Checkpoint
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.family import Family, Keys, Tensors, embeddings
from ggufsmith.convertor.reshape import pair_rope_halves
from ggufsmith.convertor.rope import rope_keys, rope_tensors

# Given the prefix of a layer's source names, yields its tensors under their names within a block.
Part = Callable[[Config, Checkpoint, str], Tensors]


def heads(config: Config) -> tuple[int, int, int]:
    """The number of heads, the number of KV heads, and their size."""
    count = config.size("num_attention_heads")
    kv_count = config.size("num_key_value_heads", count)
    size = config.size("head_dim", config.size("hidden_size") // count)
    if count % kv_count or size % 2:
        config.refuse(f"{count} heads of size {size} cannot share {kv_count} KV heads with rope")
    return count, kv_count, size


def keys(config: Config) -> Keys:
    config.require("hidden_act", "silu", "swish")
    count, kv_count, size = heads(config)
    return {
        "block_count": config.size("num_hidden_layers"),
        "context_length": config.size("max_position_embeddings"),
        "embedding_length": config.size("hidden_size"),
        "feed_forward_length": config.size("intermediate_size"),
        "vocab_size": config.size("vocab_size"),
        "attention.head_count": count,
        "attention.head_count_kv": kv_count,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": config.real("rms_norm_eps"),
        **rope_keys(config, size),
    }


def linear(checkpoint: Checkpoint, source: str, target: str, rows: int, columns: int, bias: bool) -> Tensors:
    yield f"{target}.weight", checkpoint.take(f"{source}.weight", rows, columns)
    if bias:
        yield f"{target}.bias", checkpoint.take(f"{source}.bias", rows)


def attention(config: Config, checkpoint: Checkpoint, layer: str) -> Tensors:
    (count, kv_count, size), width = heads(config), config.size("hidden_size")
    bias = config.get("attention_bias")
    for part, rows in (("q", count * size), ("k", kv_count * size), ("v", kv_count * size)):
        for name, tensor in linear(checkpoint, f"{layer}self_attn.{part}_proj", f"attn_{part}", rows, width, bias):
            yield name, tensor if part == "v" else pair_rope_halves(tensor, size)
    yield from linear(checkpoint, f"{layer}self_attn.o_proj", "attn_output", width, count * size, bias)


def mlp(config: Config, checkpoint: Checkpoint, layer: str) -> Tensors:
    width, inner = config.size("hidden_size"), config.size("intermediate_size")
    for part, shape in (("gate", (inner, width)), ("up", (inner, width)), ("down", (width, inner))):
        yield from linear(checkpoint, f"{layer}mlp.{part}_proj", f"ffn_{part}", *shape, config.get("mlp_bias"))


def tensors(config: Config, checkpoint: Checkpoint, feed_forward: Part = mlp) -> Tensors:
    width = config.size("hidden_size")
    yield from embeddings(config, checkpoint, "embed_tokens.weight", width)
    yield from rope_tensors(config, heads(config)[2])
    for index in range(config.size("num_hidden_layers")):
        layer, block = f"layers.{index}.", f"blk.{index}."
        for norm, source, part in (("attn", "input", attention), ("ffn", "post_attention", feed_forward)):
            yield f"{block}{norm}_norm.weight", checkpoint.take(f"{layer}{source}_layernorm.weight", width)
            yield from ((block + name, tensor) for name, tensor in part(config, checkpoint, layer))
    yield "output_norm.weight", checkpoint.take("norm.weight", width)


LLAMA = Family(
    model_type="llama",
    architecture="llama",
    classes=("LlamaForCausalLM", "LlamaModel"),
    prefix="model.",
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
    keys=keys,
    tensors=tensors,
    dropped={r"(.*\.)?rotary_emb\.(inv_freq|cos_cached|sin_cached)": "rope tables are computed at run time"},
)
