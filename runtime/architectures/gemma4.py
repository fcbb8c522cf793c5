"""Gemma 4: heads of two sizes, shared keys and values, embeddings for each layer, and experts beside an MLP."""

import math
from dataclasses import replace
from functools import partial

from ggufsmith.runtime.architectures import parts, ropes
from ggufsmith.runtime.architectures.loader import Loader
from ggufsmith.runtime.backends.operations import NO_WINDOW, Activation, Heads
from ggufsmith.runtime.modules.attention import Attention
from ggufsmith.runtime.modules.embedding import LayerEmbedding, Lookup
from ggufsmith.runtime.modules.layer import Branch, Layer, Rescale, Sum
from ggufsmith.runtime.modules.linear import Linear
from ggufsmith.runtime.modules.norm import Norm
from ggufsmith.runtime.modules.rope import Rope
from ggufsmith.runtime.network import Network


def gemma4(file: Loader) -> Network:
    full = ropes.rope(file, "halves")
    dimensions = file.get("rope.dimension_count_swa", int, 2 * len(full.frequencies))
    local = ropes.local_rope(file, file.size("attention.key_length_swa"), dimensions)
    cap = file.get("final_logit_softcapping", float, 30.0)
    network = parts.decoder(
        file, partial(_layer, full=full, local=local), embedding_scale=math.sqrt(file.width), logit_cap=cap
    )
    if not (size := file.get("embedding_length_per_layer_input", int)):
        return network
    table = file.table("per_layer_token_embd", file.n_vocab, len(network.layers) * size, math.sqrt(size))
    names = tuple(file.block(index).prefix + "token" for index in range(len(network.layers)))
    return replace(network, lookups=(Lookup(network.tokens, ("token",)), Lookup(table, names)))


def _layer(block: Loader, full: Rope, local: Rope) -> Layer:
    attention = _attention(block, full if _window(block) == NO_WINDOW else local)
    dense = parts.mlp(block, Activation.GELU)
    if block.has("ffn_gate_inp.weight"):
        both = Sum((Branch(block.norm("ffn_norm"), dense, block.norm("post_ffw_norm_1")), _experts(block)))
        mixing = Branch(block.norm("attn_norm"), attention, block.norm("post_attention_norm"))
        layer = Layer.of(mixing, Branch(None, both, block.norm("post_ffw_norm")))
    else:
        layer = parts.sandwich(block, attention, dense)
    scale = block.optional("layer_output_scale.weight", 1)
    return Layer.of(layer, _embedding(block), Rescale(scale) if scale else None)


def _window(block: Loader) -> int:
    return parts.window_of(block, block.size("attention.sliding_window"), period=0)


def _attention(block: Loader, rope: Rope) -> Attention:
    """The last layers borrow from the two before them: the first of those has a window, and the second has none."""
    heads, kv_heads = parts.head_counts(block)
    size = rope.head_size
    borrowers = block.get("attention.shared_kv_layers", int, 0)
    owners = block.size("block_count") - borrowers
    lender = block.block(owners - (1 if _window(block) == NO_WINDOW else 2))
    borrows = block.layer >= owners
    if borrows and (owners < 2 or (_window(lender), parts.head_counts(lender)[1]) != (_window(block), kv_heads)):
        block.refuse(f"layer {block.layer} cannot borrow the keys and values of layer {lender.layer}")
    own = [part for part in "kv" if block.has(f"attn_{part}.weight") or (part == "k" and not borrows)]
    keys = [block.linear(f"attn_{part}", kv_heads * size, block.width) for part in own]
    return Attention(
        lender.prefix if borrows else block.prefix,
        (block.linear("attn_q", heads * size, block.width), *(() if borrows else keys)),
        block.linear("attn_output", block.width, heads * size),
        heads,
        kv_heads,
        Heads(size, size, 1.0, _window(block), causal=block.is_causal),
        rope,
        q_norm=block.norm("attn_q_norm", size),
        k_norm=block.norm("attn_k_norm", size) if block.has("attn_k_norm.weight") or not borrows else None,
        v_norm=Norm(size, block.epsilon),
        sharing="borrows" if borrows else "lends" if borrowers and block == lender else None,
    )


def _experts(block: Loader) -> Branch:
    routed = replace(
        parts.experts(block, block.size("expert_feed_forward_length"), Activation.GELU),
        router_norm=Norm(
            block.width, block.epsilon, block.small("ffn_gate_inp.scale", block.width), gain=block.width**-0.5
        ),
        expert_norm=block.norm("pre_ffw_norm_2"),
        expert_scales=block.optional("ffn_down_exps.scale", block.size("expert_count")),
    )
    return Branch(None, routed, block.norm("post_ffw_norm_2"))


def _embedding(block: Loader) -> Branch | None:
    if not (size := block.get("embedding_length_per_layer_input", int)):
        return None
    file = block.block(None)
    whole = file.tensor("per_layer_model_proj.weight", block.size("block_count") * size, block.width)
    projection = Linear(block.prefix + "projection", whole.select_rows(block.layer * size, size), None, "slice")
    gate = block.linear("inp_gate", size, block.width, role="neurons")
    output = block.linear("proj", block.width, size, role="down")
    body = LayerEmbedding(
        block.prefix + "token", "token", projection, file.norm("per_layer_proj_norm", size), gate, output
    )
    return Branch(None, body, block.norm("post_norm"))
