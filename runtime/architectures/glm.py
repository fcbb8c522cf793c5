"""ChatGLM and GLM-4, whose gate and up matrices are one."""

from ggufsmith.runtime.architectures import parts, ropes
from ggufsmith.runtime.architectures.loader import Loader
from ggufsmith.runtime.modules.layer import Body
from ggufsmith.runtime.modules.rope import Rope
from ggufsmith.runtime.network import Network


def chatglm(file: Loader) -> Network:
    rope = ropes.rope(file, "pairs")
    return parts.decoder(file, lambda block: parts.pre_norm(block, *_branches(block, rope)))


def glm4(file: Loader) -> Network:
    rope = ropes.rope(file, "pairs")
    return parts.decoder(file, lambda block: parts.sandwich(block, *_branches(block, rope)))


def _branches(block: Loader, rope: Rope) -> tuple[Body, Body]:
    return parts.attention(block, rope), parts.mlp(block, gate="fused")
