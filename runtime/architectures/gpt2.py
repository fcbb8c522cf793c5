"""GPT-2: learned positions, and a bias on everything."""

from dataclasses import replace

from ggufsmith.runtime.architectures import parts
from ggufsmith.runtime.architectures.loader import Loader
from ggufsmith.runtime.backends.operations import Activation
from ggufsmith.runtime.modules.layer import Layer
from ggufsmith.runtime.network import Network


def gpt2(file: Loader) -> Network:
    return replace(parts.decoder(replace(file, layer_norms=True), _layer), positions=parts.learned_positions(file))


def _layer(block: Loader) -> Layer:
    attention = parts.attention(block, None, bias="required", output_bias="required")
    return parts.pre_norm(block, attention, parts.mlp(block, Activation.GELU, gate="none", bias="required"))
