"""DeepSeek V2 and V3, and GLM-4.7-Flash: latent attention, and experts after a few dense layers."""

import math
from dataclasses import replace

from ggufsmith.runtime.architectures import parts, ropes
from ggufsmith.runtime.architectures.loader import Loader
from ggufsmith.runtime.backends.operations import Heads
from ggufsmith.runtime.modules.latent_attention import LatentAttention
from ggufsmith.runtime.modules.layer import Body, Layer, Sum
from ggufsmith.runtime.modules.rope import Rope
from ggufsmith.runtime.network import Network

_SOFTMAX = 1  # as llama.cpp numbers the routers' functions
_SIGMOID = 2


def deepseek2(file: Loader) -> Network:
    rope = ropes.rope(file, "pairs", size=file.size("rope.dimension_count"))
    # With a multiplier, YaRN's gain moves from the turned features to all of a score.
    multiplier = file.get("rope.scaling.yarn_log_multiplier", float, 0.0)
    stated = file.get("rope.scaling.attn_factor", float, 1.0)
    gain = stated if multiplier and ropes.is_yarn(file) else stated * ropes.yarn_gain(file)
    scale = (gain * ropes.yarn_gain(file, multiplier)) ** 2 / math.sqrt(file.size("attention.key_length_mla"))
    rope = replace(rope, gain=stated) if multiplier else rope

    def layer(block: Loader) -> Layer:
        is_dense = block.layer < file.get("leading_dense_block_count", int, 0)
        return parts.pre_norm(block, _attention(block, rope, scale), parts.mlp(block) if is_dense else _experts(block))

    return parts.decoder(file, layer, predicts=True)


def _attention(block: Loader, rope: Rope, scale: float) -> LatentAttention:
    heads = block.layer_size("attention.head_count")
    key_size = block.size("attention.key_length_mla")
    value_size = block.size("attention.value_length_mla")
    rank = block.size("attention.kv_lora_rank")
    query_rank = block.get("attention.q_lora_rank", int, 0)
    return LatentAttention(
        name=block.prefix,
        query=block.linear("attn_q_a" if query_rank else "attn_q", query_rank or heads * key_size, block.width),
        latent=block.linear("attn_kv_a_mqa", rank + rope.head_size, block.width),
        query_norm=block.norm("attn_q_a_norm", query_rank) if query_rank else None,
        query_up=block.linear("attn_q_b", heads * key_size, query_rank) if query_rank else None,
        latent_norm=block.norm("attn_kv_a_norm", rank),
        key_up=block.linear("attn_k_b", heads, rank, key_size - rope.head_size),
        value_up=block.linear("attn_v_b", heads, value_size, rank),
        output=block.linear("attn_output", block.width, heads * value_size),
        rope=rope,
        how=Heads(rank + rope.head_size, rank, scale, causal=block.is_causal),
    )


def _experts(block: Loader) -> Body:
    inner = block.size("expert_feed_forward_length")
    is_glm = block.size("block_count") in (47, 48) and block.n_vocab == 154880  # whose files may not say
    function = block.get("expert_gating_func", int, 0) or (_SIGMOID if is_glm else _SOFTMAX)
    if function not in (_SOFTMAX, _SIGMOID):
        block.refuse(f"cannot run the expert gating function {function}")
    routed = replace(
        parts.experts(
            block, inner, sigmoid=function == _SIGMOID, renormalise=block.get("expert_weights_norm", bool, False)
        ),
        choice_bias=block.optional("exp_probs_b.bias", block.size("expert_count")),
        scale=block.get("expert_weights_scale", float, 0.0) or 1.0,
    )
    return Sum((routed, parts.mlp(block, inner=inner * block.size("expert_shared_count"), suffix="_shexp")))
