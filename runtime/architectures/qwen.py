"""Qwen2 and Qwen3, with experts or without, and the text models of their forms that see."""

from dataclasses import replace

from ggufsmith.runtime.architectures import parts, ropes
from ggufsmith.runtime.architectures.loader import Loader
from ggufsmith.runtime.modules.layer import Layer
from ggufsmith.runtime.network import Network


def qwen2(file: Loader, sections: ropes.Sections | None = None) -> Network:
    rope = ropes.rope(file, "halves", sections=sections)

    def layer(block: Loader) -> Layer:
        return parts.pre_norm(block, parts.attention(block, rope), parts.mlp(block))

    return parts.decoder(file, layer)


def qwen2vl(file: Loader) -> Network:
    return qwen2(file, "in turn")


def qwen2moe(file: Loader) -> Network:
    rope = ropes.rope(file, "halves")

    def layer(block: Loader) -> Layer:
        routed = parts.qwen_experts(block, renormalise=False)
        return parts.pre_norm(block, parts.attention(block, rope), parts.with_gated_shared_expert(block, routed))

    return parts.decoder(file, layer, output="required")


def qwen3(file: Loader, sections: ropes.Sections | None = None) -> Network:
    rope = ropes.rope(file, "halves", sections=sections)

    def layer(block: Loader) -> Layer:
        return parts.pre_norm(block, parts.attention(block, rope, qk_norm=True), parts.mlp(block))

    return replace(parts.decoder(file, layer), ranker=parts.label_head(file, "never"))


def qwen3vl(file: Loader) -> Network:
    return qwen3(file, "interleaved")


def qwen3moe(file: Loader) -> Network:
    rope = ropes.rope(file, "halves")

    def layer(block: Loader) -> Layer:
        return parts.pre_norm(block, parts.attention(block, rope, qk_norm=True), parts.qwen_experts(block))

    return parts.decoder(file, layer)
