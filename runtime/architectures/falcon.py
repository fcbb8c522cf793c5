"""Falcon: both branches start from the same stream."""

from dataclasses import replace

from ggufsmith.runtime.architectures import parts, ropes
from ggufsmith.runtime.architectures.loader import Loader
from ggufsmith.runtime.backends.operations import Activation
from ggufsmith.runtime.modules.layer import Branch, Layer, Sum
from ggufsmith.runtime.network import Network


def falcon(file: Loader) -> Network:
    rope = ropes.rope(file, "halves")

    def layer(block: Loader) -> Layer:
        attention = parts.attention(block, rope, bias="never")
        mlp = parts.mlp(block, Activation.GELU, gate="none")
        if not block.has("attn_norm_2.weight"):
            return Layer.of(Branch(block.norm("attn_norm"), Sum((attention, mlp))))
        branches = Branch(block.norm("attn_norm_2"), attention), Branch(block.norm("attn_norm"), mlp)
        return Layer.of(Branch(None, Sum(branches)))

    return parts.decoder(replace(file, layer_norms=True), layer)
