"""gpt-oss: attention sinks, a window in every other layer, and experts with biases."""

from dataclasses import replace

from ggufsmith.runtime.architectures import parts, ropes
from ggufsmith.runtime.architectures.loader import Loader
from ggufsmith.runtime.backends.operations import NO_WINDOW, Activation
from ggufsmith.runtime.modules.layer import Layer
from ggufsmith.runtime.network import Network


def gpt_oss(file: Loader) -> Network:
    full = ropes.rope(file, "halves")
    local = ropes.rope(file, "halves", ropes.window_base(file))

    def layer(block: Loader) -> Layer:
        window = parts.window_of(block, file.size("attention.sliding_window"), period=2)
        attention = parts.attention(
            block, full if window == NO_WINDOW else local, output_bias="required", window=window
        )
        attention = replace(attention, sinks=block.small("attn_sinks.weight", attention.heads))
        experts = parts.experts(
            block, file.size("expert_feed_forward_length"), Activation.CLAMPED_SILU, bias="required"
        )
        return parts.pre_norm(block, attention, experts, "post_attention_norm")

    return parts.decoder(file, layer, output="required")
