"""The modules that most architectures have, under llama.cpp's usual tensor names."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from ggufsmith.runtime.architectures.loader import Loader, Presence
from ggufsmith.runtime.backends.operations import NO_WINDOW, Activation, Heads, Routing
from ggufsmith.runtime.modules.attention import Attention
from ggufsmith.runtime.modules.embedding import Lookup, Table
from ggufsmith.runtime.modules.head import Head
from ggufsmith.runtime.modules.layer import Body, Branch, Layer, Sum
from ggufsmith.runtime.modules.linear import Linear, Role
from ggufsmith.runtime.modules.mlp import MLP, Gated
from ggufsmith.runtime.modules.moe import MoE
from ggufsmith.runtime.modules.prediction import NextToken, Predictor
from ggufsmith.runtime.modules.rope import Rope
from ggufsmith.runtime.network import Network

Gate = Literal["separate", "fused", "none"]


def head_size(file: Loader) -> int:
    return file.size("attention.key_length", file.width // file.layer_size("attention.head_count"))


def head_counts(block: Loader) -> tuple[int, int]:
    """Of queries, and of keys and values."""
    heads = block.layer_size("attention.head_count")
    kv_heads = block.layer_size("attention.head_count_kv", heads)
    if heads % kv_heads:
        block.refuse("its counts of heads do not fit together")
    return heads, kv_heads


def window_of(block: Loader, window: int, period: int) -> int:
    """Every nth layer sees past the window, unless the file lists the layers that have one."""
    if (is_windowed := block.listed("attention.sliding_window_pattern")) is None:
        period = block.get("attention.sliding_window_pattern", int, period)
        is_windowed = not period or (block.layer + 1) % period != 0
    return window if window and is_windowed else NO_WINDOW


def attention(
    block: Loader,
    rope: Rope | None,
    *,
    bias: Presence = "optional",
    output_bias: Presence = "never",
    qk_norm: bool = False,
    is_gated: bool = False,
    scale: float = 0.0,
    window: int = NO_WINDOW,
    cap: float = 0.0,
) -> Attention:
    heads, kv_heads = head_counts(block)
    size = head_size(block)
    if block.get("attention.value_length", int, size) != size:
        block.refuse("its keys and values differ in size")
    rows = {"q": heads * size * (2 if is_gated else 1), "k": kv_heads * size, "v": kv_heads * size}
    if block.has("attn_qkv.weight"):
        rows = {"qkv": sum(rows.values())}
    return Attention(
        block.prefix,
        tuple(block.linear(f"attn_{part}", count, block.width, bias=bias) for part, count in rows.items()),
        block.linear("attn_output", block.width, heads * size, bias=output_bias),
        heads,
        kv_heads,
        Heads(size, size, scale or 1 / math.sqrt(size), window, cap, block.is_causal),
        rope,
        q_norm=block.norm("attn_q_norm", size) if qk_norm else None,
        k_norm=block.norm("attn_k_norm", size) if qk_norm else None,
        is_gated=is_gated,
    )


def mlp(
    block: Loader,
    activation: Activation = Activation.SILU,
    *,
    gate: Gate = "separate",
    bias: Presence = "never",
    inner: int | None = None,
    suffix: str = "",
    stack: tuple[int, ...] = (),
) -> MLP:
    inner = inner or block.layer_size("feed_forward_length")
    rows = {"separate": {"up": inner, "gate": inner}, "fused": {"up": 2 * inner}, "none": {"up": inner}}[gate]
    if stack and block.has(f"ffn_gate_up{suffix}.weight"):
        rows = {"gate_up": 2 * inner}

    def linear(part: str, rows: int, columns: int, role: Role) -> Linear:
        bound = block.linear(f"ffn_{part}{suffix}", *stack, rows, columns, role=role, bias=bias)
        return replace(bound, stacked_by="expert", active=block.size("expert_used_count")) if stack else bound

    inputs = tuple(linear(part, count, block.width, "neurons") for part, count in rows.items())
    return MLP(inputs, linear("down", block.width, inner, "down"), activation)


def has_experts(file: Loader) -> bool:
    return bool(file.get("expert_count", int, 0))


def experts(
    block: Loader,
    inner: int,
    activation: Activation = Activation.SILU,
    *,
    bias: Presence = "never",
    sigmoid: bool = False,
    renormalise: bool = True,
) -> MoE:
    count = block.size("expert_count")
    groups = block.get("expert_group_count", int, 0) or 1
    groups_used = block.size("expert_group_used_count") if groups > 1 else 1
    routing = Routing(block.size("expert_used_count"), sigmoid, renormalise, groups, groups_used)
    if count % groups or groups_used > groups or routing.used > count // groups * groups_used:
        block.refuse("its counts of experts do not fit together")
    router = block.linear("ffn_gate_inp", count, block.width, role="router", bias=bias)
    return MoE(router, mlp(block, activation, bias=bias, inner=inner, suffix="_exps", stack=(count,)), routing)


def qwen_experts(block: Loader, renormalise: bool = True) -> MoE:
    spread = block.layer_size("feed_forward_length", 1) // block.size("expert_used_count")
    return experts(block, block.size("expert_feed_forward_length", spread), renormalise=renormalise)


def with_gated_shared_expert(block: Loader, routed: MoE) -> Body:
    inner = block.size("expert_shared_feed_forward_length", block.layer_size("feed_forward_length", 1))
    shared = mlp(block, inner=inner, suffix="_shexp")
    return Sum((routed, Gated(block.small("ffn_gate_inp_shexp.weight", block.width), shared)))


def pre_norm(block: Loader, mixer: Body, feed_forward: Body, second_norm: str = "ffn_norm") -> Layer:
    return Layer.of(Branch(block.norm("attn_norm"), mixer), Branch(block.norm(second_norm), feed_forward))


def sandwich(block: Loader, mixer: Body, feed_forward: Body) -> Layer:
    """Each branch has a norm before it and one after it."""
    return Layer.of(
        Branch(block.norm("attn_norm"), mixer, block.norm("post_attention_norm")),
        Branch(block.norm("ffn_norm"), feed_forward, block.norm("post_ffw_norm")),
    )


def decoder(
    file: Loader,
    layer: Callable[[Loader], Layer],
    *,
    output: Presence = "optional",
    embedding_scale: float = 1.0,
    logit_cap: float = 0.0,
    predicts: bool = False,
) -> Network:
    """Without an output matrix, the embedding gives the logits. If it `predicts`, its last blocks may be predictors."""
    tokens = file.table("token_embd", file.n_vocab, file.width, embedding_scale)
    logits = Linear(tokens.name, tokens.weight, None, "embedding")
    if output == "required" or (output == "optional" and file.has("output.weight")):
        logits = file.linear("output", file.n_vocab, file.width, role="output")
    head = Head(file.norm("output_norm"), None if file.is_pooled else logits, cap=logit_cap)
    blocks = file.size("block_count")
    depth = blocks - (file.get("nextn_predict_layers", int, 0) if predicts else 0)
    if depth < 1:
        file.refuse("it has no layers but those that predict further tokens")
    layers = tuple(layer(file.block(index)) for index in range(depth))
    predictors: list[Predictor] = []
    for index in range(depth, blocks):
        predictors.append(
            _predictor(file.block(index), layer, tokens, predictors[-1].head if predictors else head, 1 + index - depth)
        )
    return Network(file.model.source, tokens, layers, head, predictors=tuple(predictors))


def _predictor(block: Loader, layer: Callable[[Loader], Layer], tokens: Table, earlier: Head, ahead: int) -> Predictor:
    """It shares the model's embedding and output matrix, unless it has its own."""
    assert earlier.norm
    width = block.width
    head = earlier
    if block.has("nextn.embed_tokens.weight"):
        tokens = block.table("nextn.embed_tokens", block.n_vocab, width)
    if block.has("nextn.shared_head_norm.weight"):
        head = replace(head, norm=block.norm("nextn.shared_head_norm"))
    if block.has("nextn.shared_head_head.weight"):
        head = replace(head, output=block.linear("nextn.shared_head_head", block.n_vocab, width, role="output"))
    projection = block.linear("nextn.eh_proj", width, 2 * width)
    name = block.prefix + "token"
    start = NextToken(earlier.norm, name, block.norm("nextn.enorm"), block.norm("nextn.hnorm"), projection)
    return Predictor(Lookup(tokens, (name,), ahead), Layer.of(start, layer(block)), head)


def learned_positions(file: Loader) -> Table:
    count = file.size("context_length")
    if file.length > count:
        file.refuse(f"has positions for {count} tokens, not {file.length}")
    return file.table("position_embd", count, file.width)


def label_head(file: Loader, bias: Presence) -> tuple[Linear, ...]:
    labels = len(file.get("classifier.output_labels", list, [])) or 1
    return (
        (file.linear("cls.output", labels, file.width, role="output", bias=bias),)
        if file.has("cls.output.weight")
        else ()
    )
