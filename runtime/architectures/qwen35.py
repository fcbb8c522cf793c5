"""Qwen3.5 and Qwen3-Next: delta nets, with gated attention in every few layers and in the predictors."""

from dataclasses import replace
from functools import partial

from ggufsmith.runtime.architectures import parts, ropes
from ggufsmith.runtime.architectures.loader import Loader
from ggufsmith.runtime.modules.delta_net import DeltaNet
from ggufsmith.runtime.modules.layer import Layer
from ggufsmith.runtime.modules.norm import Norm
from ggufsmith.runtime.modules.rope import Rope
from ggufsmith.runtime.network import Network


def qwen35(file: Loader) -> Network:
    rope = ropes.rope(file, "halves", sections="interleaved")
    return parts.decoder(file, partial(_layer, rope=rope, is_grouped=False), predicts=True)


def qwen3next(file: Loader) -> Network:
    return parts.decoder(file, partial(_layer, rope=ropes.rope(file, "halves"), is_grouped=True), predicts=True)


def _layer(block: Loader, rope: Rope, is_grouped: bool) -> Layer:
    if (is_recurrent := block.listed("attention.recurrent_layers")) is None:
        depth = block.size("block_count") - block.get("nextn_predict_layers", int, 0)
        is_recurrent = block.layer < depth and (block.layer + 1) % block.size("full_attention_interval", 4) != 0
    mixer = _delta_net(block, is_grouped) if is_recurrent else parts.attention(block, rope, qk_norm=True, is_gated=True)
    has_experts = parts.has_experts(block)
    feed_forward = parts.with_gated_shared_expert(block, parts.qwen_experts(block)) if has_experts else parts.mlp(block)
    return parts.pre_norm(block, mixer, feed_forward, "post_attention_norm")


def _delta_net(block: Loader, is_grouped: bool) -> DeltaNet:
    size = block.size("ssm.state_size")
    heads = block.size("ssm.time_step_rank")
    key_heads = block.size("ssm.group_count")
    if heads % key_heads or block.size("ssm.inner_size") != heads * size:
        block.refuse("its counts of heads do not fit together")
    channels = (2 * key_heads + heads) * size
    rows = {"attn_qkv": channels, "attn_gate": heads * size}
    rows |= {"ssm_ba": 2 * heads} if is_grouped else {"ssm_beta": heads, "ssm_alpha": heads}
    unit_length = Norm(size, block.epsilon / size, gain=size**-0.5)
    return DeltaNet(
        name=block.prefix,
        inputs=tuple(block.linear(name, count, block.width) for name, count in rows.items()),
        filters=block.small("ssm_conv1d.weight", channels, block.size("ssm.conv_kernel")),
        q_norm=replace(unit_length, gain=1 / size),
        k_norm=unit_length,
        alpha_bias=block.small("ssm_dt.bias", 1, heads),
        rates=block.small("ssm_a", heads),
        output_norm=block.norm("ssm_norm", size),
        output=block.linear("ssm_out", block.width, heads * size),
        heads=heads,
        key_heads=key_heads,
        is_grouped=is_grouped,
    )
