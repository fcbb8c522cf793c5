"""RWKV-6."""

from dataclasses import replace

from ggufsmith.runtime.architectures import parts
from ggufsmith.runtime.architectures.loader import Loader
from ggufsmith.runtime.modules.layer import Branch, Layer, Rescale
from ggufsmith.runtime.modules.module import Small
from ggufsmith.runtime.modules.norm import Norm
from ggufsmith.runtime.modules.rwkv import BLENDS, ChannelMix, TimeMix
from ggufsmith.runtime.network import Network

_GROUP_EPSILON = 64e-5


def rwkv6(file: Loader) -> Network:
    file = replace(file, layer_norms=True)
    return replace(parts.decoder(file, _layer, output="required"), embedding_norm=file.norm("token_embd_norm"))


def _layer(block: Loader) -> Layer:
    period = block.get("rescale_every_n_layers", int, 0)
    return Layer.of(
        Branch(block.norm("attn_norm"), _time_mix(block)),
        Branch(block.norm("attn_norm_2"), _channel_mix(block)),
        Rescale(0.5) if period and (block.layer + 1) % period == 0 else None,
    )


def _time_mix(block: Loader) -> TimeMix:
    width = block.width
    size = block.size("wkv.head_size")
    blend_rank = block.size("time_mix_extra_dim")
    decay_rank = block.size("time_decay_extra_dim")
    if width % size:
        block.refuse("its counts of heads do not fit together")
    if block.has("time_mix_lerp_fused.weight"):
        fused = block.tensor("time_mix_lerp_fused.weight", len(BLENDS), 1, 1, width)
        blends = [Small(fused.select_rows(index, 1)) for index in range(len(BLENDS))]
    else:
        blends = [block.small(f"time_mix_lerp_{part}.weight", 1, width) for part in BLENDS]
    decay_up = block.linear("time_mix_decay_w2", width, decay_rank)
    square = {
        name: block.linear(f"time_mix_{name}", width, width)
        for name in ("key", "value", "receptance", "gate", "output")
    }
    return TimeMix(
        name=block.prefix + "time",
        first_blend=block.small("time_mix_lerp_x.weight", width),
        blend_down=block.linear("time_mix_w1", len(BLENDS) * blend_rank, width),
        blend_up=block.linear("time_mix_w2", len(BLENDS), width, blend_rank),
        blends=tuple(blends),
        decay_down=block.linear("time_mix_decay_w1", decay_rank, width),
        decay_up=replace(decay_up, bias=block.small("time_mix_decay.weight", 1, width)),
        bonus=block.small("time_mix_first.weight", width // size, size),
        group_norm=Norm(size, _GROUP_EPSILON, centres=True),
        group_weight=block.small("time_mix_ln.weight", width),
        group_bias=block.small("time_mix_ln.bias", 1, width),
        **square,
    )


def _channel_mix(block: Loader) -> ChannelMix:
    width = block.width
    inner = block.layer_size("feed_forward_length")
    return ChannelMix(
        name=block.prefix + "channel",
        receptance_blend=block.small("channel_mix_lerp_r.weight", width),
        receptance=block.linear("channel_mix_receptance", width, width),
        key_blend=block.small("channel_mix_lerp_k.weight", width),
        key=block.linear("channel_mix_key", inner, width, role="neurons"),
        value=block.linear("channel_mix_value", width, inner, role="down"),
    )
