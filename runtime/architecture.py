"""What each architecture computes, the sizes that a file states, and the tensors that they imply."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Model


@dataclass(frozen=True)
class Architecture:
    layer_norm: bool = False  # else RMS norm
    rope: bool = True  # else learned positions
    gated: bool = True  # SwiGLU, else GELU
    multipliers: bool = False  # Granite's four scales
    needs_biases: bool = False


ARCHITECTURES = {
    "gpt2": Architecture(layer_norm=True, rope=False, gated=False, needs_biases=True),
    "granite": Architecture(multipliers=True),
    "granitemoe": Architecture(multipliers=True),
    "llama": Architecture(),
}


@dataclass(frozen=True)
class Hyperparameters:
    architecture: Architecture
    n_vocab: int
    n_layer: int
    n_embd: int
    n_ff: int
    n_head: int
    n_head_kv: int
    head_size: int
    n_expert: int
    n_expert_used: int
    context_length: int
    epsilon: float
    attention_scale: float
    embedding_scale: float
    residual_scale: float
    logit_scale: float  # divides


def read_hyperparameters(model: Model) -> Hyperparameters:
    """Also checks every tensor against them, so that no kernel sees a wrong shape."""
    if (architecture := ARCHITECTURES.get(model.architecture)) is None:
        raise InputError(
            f"{model.source}: cannot run the architecture {model.architecture!r}, only {', '.join(ARCHITECTURES)}"
        )

    def size(key: str, default: int | None = None) -> int:
        if (value := model.get(key, int, default)) < 1:
            raise InputError(f"{model.source}: the key {model.architecture}{key} is 0")
        return value

    def multiplier(key: str, default: float) -> float:
        return (architecture.multipliers and model.get(key, float, 0.0)) or default

    n_embd, n_head = size(".embedding_length"), size(".attention.head_count")
    head_size, n_expert = size(".attention.key_length", n_embd // n_head), model.get(".expert_count", int, 0)
    norm = "layer_norm" if architecture.layer_norm else "layer_norm_rms"
    hp = Hyperparameters(
        architecture=architecture,
        n_vocab=len(model.get("tokenizer.ggml.tokens", list)),
        n_layer=size(".block_count"),
        n_embd=n_embd,
        n_ff=size(".feed_forward_length"),
        n_head=n_head,
        n_head_kv=size(".attention.head_count_kv", n_head),
        head_size=head_size,
        n_expert=n_expert,
        n_expert_used=size(".expert_used_count") if n_expert else 0,
        context_length=size(".context_length"),
        epsilon=model.get(f".attention.{norm}_epsilon", float),
        attention_scale=multiplier(".attention.scale", 1 / math.sqrt(head_size)),
        embedding_scale=multiplier(".embedding_scale", 1.0),
        residual_scale=multiplier(".residual_scale", 1.0),
        logit_scale=multiplier(".logit_scale", 1.0),
    )
    if hp.n_head % hp.n_head_kv or hp.n_expert_used > hp.n_expert or (architecture.rope and head_size % 2):
        raise InputError(f"{model.source}: its counts of heads or experts do not fit together")
    _check_tensors(model, hp)
    return hp


def _check_tensors(model: Model, hp: Hyperparameters) -> None:
    unseen = dict(model.tensors)
    for name, shape, required in _expected_tensors(model, hp):
        tensor = unseen.pop(name, None)
        if tensor is None and required:
            raise InputError(f"{model.source}: the tensor {name} is missing")
        if tensor is not None and tensor.shape != shape:
            raise InputError(f"{model.source}: the tensor {name} has the shape {tensor.shape}, not {shape}")
    if unseen:
        raise InputError(f"{model.source}: cannot run {model.architecture} with the tensor {next(iter(unseen))}")


def _expected_tensors(model: Model, hp: Hyperparameters) -> Iterator[tuple[str, tuple[int, ...], bool]]:
    """Name, shape, and whether the tensor is required."""
    kind, width = hp.architecture, hp.n_embd
    q, kv = hp.n_head * hp.head_size, hp.n_head_kv * hp.head_size

    def module(name: str, *shape: int) -> Iterator[tuple[str, tuple[int, ...], bool]]:
        yield f"{name}.weight", shape, True
        if len(shape) == 2 or kind.layer_norm:
            yield f"{name}.bias", shape[:1], kind.needs_biases

    yield "token_embd.weight", (hp.n_vocab, width), True
    yield "output.weight", (hp.n_vocab, width), False
    yield from module("output_norm", width)
    if kind.rope:
        yield "rope_freqs.weight", (model.get(".rope.dimension_count", int, hp.head_size) // 2,), False
    else:
        yield "position_embd.weight", (hp.context_length, width), True

    for layer in range(hp.n_layer):
        block = f"blk.{layer}."
        yield from module(block + "attn_norm", width)
        yield from module(block + "ffn_norm", width)
        fused = block + "attn_qkv.weight" in model.tensors
        for name, rows in ({"qkv": q + 2 * kv} if fused else {"q": q, "k": kv, "v": kv}).items():
            yield from module(f"{block}attn_{name}", rows, width)
        yield from module(block + "attn_output", width, q)

        suffix, experts = ("_exps", (hp.n_expert,)) if hp.n_expert else ("", ())
        if experts:
            yield block + "ffn_gate_inp.weight", (hp.n_expert, width), True
        for name in ("gate", "up") if kind.gated else ("up",):
            yield from module(f"{block}ffn_{name}{suffix}", *experts, hp.n_ff, width)
        yield from module(f"{block}ffn_down{suffix}", *experts, width, hp.n_ff)
