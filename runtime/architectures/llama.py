"""Llama, and the architectures that differ from it in a setting or two."""

from dataclasses import replace
from functools import partial

from ggufsmith.runtime.architectures import parts, ropes
from ggufsmith.runtime.architectures.loader import Loader
from ggufsmith.runtime.modules.layer import Layer
from ggufsmith.runtime.modules.rope import Rope
from ggufsmith.runtime.network import Network


def llama(file: Loader) -> Network:
    return parts.decoder(file, partial(_layer, rope=ropes.rope(file, "pairs")))


def _layer(block: Loader, rope: Rope | None, scale: float = 0.0) -> Layer:
    attention = parts.attention(block, rope, output_bias="optional", scale=scale)
    if not parts.has_experts(block):
        return parts.pre_norm(block, attention, parts.mlp(block, bias="optional"))
    inner = block.size("expert_feed_forward_length", block.layer_size("feed_forward_length"))
    return parts.pre_norm(block, attention, parts.experts(block, inner))


def granite(file: Loader) -> Network:
    """It has four multipliers, of which 0 means unset."""
    rope = ropes.rope(file, "pairs") if file.get("rope.scaling.finetuned", bool, True) else None
    layer = partial(_layer, rope=rope, scale=file.get("attention.scale", float, 0.0))
    network = parts.decoder(file, layer, embedding_scale=file.get("embedding_scale", float, 0.0) or 1.0)
    head = replace(network.head, divisor=file.get("logit_scale", float, 0.0) or 1.0)
    return replace(network, head=head, residual_scale=file.get("residual_scale", float, 0.0) or 1.0)


def internlm2(file: Loader) -> Network:
    rope = ropes.rope(file, "pairs")

    def layer(block: Loader) -> Layer:
        return parts.pre_norm(block, parts.attention(block, rope), parts.mlp(block))

    return parts.decoder(file, layer, output="required")


def phi3(file: Loader) -> Network:
    rope = ropes.rope(file, "halves")

    def layer(block: Loader) -> Layer:
        return parts.pre_norm(block, parts.attention(block, rope), parts.mlp(block, gate="fused"))

    return parts.decoder(file, layer)


def smollm3(file: Loader) -> Network:
    """Every fourth layer has no rope."""
    rope = ropes.rope(file, "pairs")

    def layer(block: Loader) -> Layer:
        attention = parts.attention(block, rope if (block.layer + 1) % 4 else None)
        return parts.pre_norm(block, attention, parts.mlp(block))

    return parts.decoder(file, layer)
