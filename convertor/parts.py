"""The parts that families are put together from. They read a config under Llama's field names."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from ggufsmith.convertor.config import Config
from ggufsmith.convertor.family import Difference, Keys, Tensors
from ggufsmith.convertor.rope import rope_keys, rope_tensors
from ggufsmith.convertor.weights.checkpoint import Checkpoint
from ggufsmith.convertor.weights.reshape import pair_rope_halves, same_bytes, stack, ungroup
from ggufsmith.core.model import Tensor

# Given the prefix of a layer's source names, yields its tensors under their names within a block.
Part = Callable[[Config, Checkpoint, str], Tensors]
# Given a layer's index, the fields that its parts read in place of the model's.
LayerFields = Callable[[Config, int], Mapping[str, Any]]

LLAMA_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
}
LLAMA_IDS = {"bos_token_id": 1, "eos_token_id": 2}
_MAX_LAYERS = 4096
TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")


def heads(config: Config) -> tuple[int, int, int]:
    """The number of heads, the number of KV heads, and their size."""
    count = config.size("num_attention_heads")
    kv_count = config.size("num_key_value_heads", count)
    size = config.size("head_dim", config.size("hidden_size") // count)
    if count % kv_count or size % 2:
        config.refuse(f"{count} heads of size {size} cannot share {kv_count} KV heads")
    return count, kv_count, size


def layer_count(config: Config) -> int:
    if config.size("num_hidden_layers") > _MAX_LAYERS:
        config.refuse(f"it claims more than {_MAX_LAYERS} layers")
    return config.size("num_hidden_layers")


def full_attention_period(config: Config, stated: int, usual: int) -> int:
    """Every nth layer attends to the whole text. `layer_types` counts before the `stated` n."""
    if not (kinds := config.get("layer_types")):
        return stated
    count = layer_count(config)
    period = kinds.index("full_attention") + 1 if "full_attention" in kinds else max(usual, count + 1)
    if [kind == "full_attention" for kind in kinds] != [(i + 1) % period == 0 for i in range(count)]:
        config.refuse("llama.cpp needs full attention in every nth layer, and layer_types has another pattern")
    return period


def size_keys(config: Config) -> Keys:
    return {
        "block_count": layer_count(config),
        "context_length": config.size("max_position_embeddings"),
        "embedding_length": config.size("hidden_size"),
        "feed_forward_length": config.size("intermediate_size"),
        "attention.head_count": config.size("num_attention_heads"),
    }


def decoder_keys(config: Config, partial_rope: bool = False, square: bool = False) -> Keys:
    """Of a decoder with rope and RMS norms. If `square`, llama.cpp needs the heads to fill the width."""
    config.require("hidden_act", "silu", "swish")
    count, kv_count, size = heads(config)
    if square and count * size != config.size("hidden_size"):
        config.refuse(f"llama.cpp needs this model's {count} heads of size {size} to fill its width")
    return size_keys(config) | {
        "vocab_size": config.size("vocab_size"),
        "attention.head_count_kv": kv_count,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": config.real("rms_norm_eps"),
        **rope_keys(config, size, partial_rope),
    }


def expert_keys(config: Config) -> Keys:
    count = expert_count(config)
    used = config.size("num_experts_per_tok")
    if used > count:
        config.refuse(f"num_experts_per_tok is {used}, of only {count} experts")
    return {"expert_count": count, "expert_used_count": used}


def expert_count(config: Config) -> int:
    return config.size("num_local_experts", config.get("num_experts"))


def ignored_window(config: Config) -> list[Difference]:
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    if not window or config.size("sliding_window") >= config.size("max_position_embeddings"):
        return []
    layers = ["full_attention"] * config.size("num_hidden_layers")
    settings = {"sliding_window": None} | ({"layer_types": layers} if "use_sliding_window" in config.values else {})
    return [Difference(f"llama.cpp ignores the sliding window of {window} tokens", settings)]


def tanh_gelu(config: Config, key: str) -> list[Difference]:
    config.require(key, "gelu", *TANH_GELUS)
    exact = config.get(key, "gelu") == "gelu"
    return [Difference("llama.cpp computes GELU in its tanh form", {key: "gelu_pytorch_tanh"})] if exact else []


def embeddings(config: Config, checkpoint: Checkpoint, name: str, head_name: str = "lm_head.weight") -> Tensors:
    """A tied head is left out, whichever of the two names it was saved under."""
    shape = (config.size("vocab_size"), config.size("hidden_size"))
    tied = config.get("tie_word_embeddings")
    table = checkpoint.take(checkpoint.first_of(name, head_name) if tied else name, *shape)
    yield "token_embd.weight", table
    if not tied or head_name in checkpoint:
        head = checkpoint.take(head_name, *shape)
        if not (tied and same_bytes(head, table)):  # transformers too unties a head that differs
            yield "output.weight", head


def block(config: Config, checkpoint: Checkpoint, layer: str, index: int, parts: Iterable[Part]) -> Tensors:
    for part in parts:
        yield from ((f"blk.{index}.{name}", tensor) for name, tensor in part(config, checkpoint, layer))


def layers(
    config: Config, checkpoint: Checkpoint, prefix: str, parts: Iterable[Part], fields: LayerFields | None = None
) -> Tensors:
    for index in range(config.size("num_hidden_layers")):
        own = config.changed(fields(config, index)) if fields else config
        yield from block(own, checkpoint, f"{prefix}.{index}.", index, parts)


def when(key: str, *parts: Part, otherwise: Part | None = None) -> Part:
    """`parts` in the layers where a field is set."""

    def tensors(config: Config, checkpoint: Checkpoint, layer: str) -> Tensors:
        if config.get(key):
            for part in parts:
                yield from part(config, checkpoint, layer)
        elif otherwise:
            yield from otherwise(config, checkpoint, layer)

    return tensors


def decoder(
    *parts: Part,
    embedding: str = "embed_tokens.weight",
    head: str = "lm_head.weight",
    fields: LayerFields | None = None,
) -> Callable[[Config, Checkpoint], Tensors]:
    """A model laid out as Llama is, whose layers have these parts."""

    def tensors(config: Config, checkpoint: Checkpoint) -> Tensors:
        yield from embeddings(config, checkpoint, embedding, head)
        yield from rope_tensors(config, heads(config)[2])
        yield from layers(config, checkpoint, "layers", parts, fields)
        yield "output_norm.weight", checkpoint.take("norm.weight", config.size("hidden_size"))

    return tensors


def linear(checkpoint: Checkpoint, source: str, target: str, rows: int, columns: int, bias: bool = False) -> Tensors:
    yield f"{target}.weight", checkpoint.take(f"{source}.weight", rows, columns)
    if bias:
        yield f"{target}.bias", checkpoint.take(f"{source}.bias", rows)


def layer_norm(config: Config, checkpoint: Checkpoint, source: str, target: str) -> Tensors:
    for part, older in (("weight", "gamma"), ("bias", "beta")):
        name = checkpoint.first_of(f"{source}.{part}", f"{source}.{older}")
        yield f"{target}.{part}", checkpoint.take(name, config.size("hidden_size"))


def norms(**sources: str) -> Part:
    """RMS norms, each given as its name in GGUF and its name in the source."""
    return lambda config, checkpoint, layer: (
        (f"{target}.weight", checkpoint.take(f"{layer}{source}.weight", config.size("hidden_size")))
        for target, source in sources.items()
    )


PRE_NORMS = norms(attn_norm="input_layernorm", ffn_norm="post_attention_layernorm")
# The same two, as newer architectures name them.
RENAMED_PRE_NORMS = norms(attn_norm="input_layernorm", post_attention_norm="post_attention_layernorm")


def attention(*, permute: bool = False, output_bias: bool = True, qk_norm: bool = False, gated: bool = False) -> Part:
    """`attention_bias` gives Q, K and V biases, and the output one too if `output_bias`.

    If `gated`, each head's query is followed by a gate for its output. A layer's `qkv_parts` may be fewer than "qkv".
    """

    def tensors(config: Config, checkpoint: Checkpoint, layer: str) -> Tensors:
        (count, kv_count, size) = heads(config)
        width = config.size("hidden_size")
        bias = config.get("attention_bias")
        layer = layer + "self_attn."
        projections = config.get("qkv_parts", "qkv")
        query_rows = 2 * count * size if gated else count * size
        for part in projections:
            rows = query_rows if part == "q" else kv_count * size
            for name, tensor in linear(checkpoint, f"{layer}{part}_proj", f"attn_{part}", rows, width, bias):
                yield name, pair_rope_halves(tensor, size) if permute and part != "v" else tensor
        yield from linear(checkpoint, f"{layer}o_proj", "attn_output", width, count * size, bias and output_bias)
        for part in projections.removesuffix("v") if qk_norm else ():
            yield f"attn_{part}_norm.weight", checkpoint.take(f"{layer}{part}_norm.weight", size)

    return tensors


def mlp(
    *sources: str, module: str = "mlp", suffix: str = "", size: str = "intermediate_size", biased: bool = False
) -> Part:
    """The names of gate, up and down; or of a fused gate and up, and down. `biased` follows `mlp_bias`."""
    sources = sources or ("gate_proj", "up_proj", "down_proj")

    def tensors(config: Config, checkpoint: Checkpoint, layer: str) -> Tensors:
        width = config.size("hidden_size")
        inner = config.size(size)
        bias = biased and config.get("mlp_bias")
        shapes = {"gate": (inner, width), "up": (inner, width)} if len(sources) == 3 else {"up": (2 * inner, width)}
        for source, (part, (rows, columns)) in zip(sources, (shapes | {"down": (width, inner)}).items(), strict=True):
            yield from linear(checkpoint, f"{layer}{module}.{source}", f"ffn_{part}{suffix}", rows, columns, bias)

    return tensors


def experts(size: str = "intermediate_size") -> Part:
    """A router and its experts."""

    def tensors(config: Config, checkpoint: Checkpoint, layer: str) -> Tensors:
        modules = (f"{layer}mlp.", f"{layer}block_sparse_moe.")
        router = _spelled(checkpoint, modules, "gate.weight", "router.layer.weight", "router.weight")
        yield "ffn_gate_inp.weight", checkpoint.take(router, expert_count(config), config.size("hidden_size"))
        for part, matrices in expert_matrices(config, checkpoint, modules, config.size(size)).items():
            yield f"ffn_{part}_exps.weight", stack(matrices)

    return tensors


def expert_matrices(
    config: Config, checkpoint: Checkpoint, modules: tuple[str, ...], inner: int
) -> dict[str, list[Tensor]]:
    """Each expert's gate, up and down, whether these are stored one by one or fused, in one of `modules`."""
    count = expert_count(config)
    width = config.size("hidden_size")
    name = partial(_spelled, checkpoint, modules)
    if (fused := name("experts.gate_up_proj", "input_linear.weight")) in checkpoint:
        gate, up = ungroup(checkpoint.take(fused, count, 2 * inner, width), inner, inner)
        down = checkpoint.take(name("experts.down_proj", "output_linear.weight"), count, width, inner)
        return {"gate": gate, "up": up, "down": [down.matrix(e) for e in range(count)]}
    return {
        part: [
            checkpoint.take(name(f"experts.{e}.{part}_proj.weight", f"experts.{e}.{older}.weight"), *shape)
            for e in range(count)
        ]
        for part, older, shape in (
            ("gate", "w1", (inner, width)),
            ("up", "w3", (inner, width)),
            ("down", "w2", (width, inner)),
        )
    }


def _spelled(checkpoint: Checkpoint, modules: tuple[str, ...], *spellings: str) -> str:
    return checkpoint.first_of(*(module + spelling for spelling in spellings for module in modules))
