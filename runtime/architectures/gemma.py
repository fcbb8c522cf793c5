"""Gemma 2 and 3: four norms in a layer, and windows in most layers."""

import math

from ggufsmith.runtime.architectures import parts, ropes
from ggufsmith.runtime.architectures.loader import Loader
from ggufsmith.runtime.backends.operations import NO_WINDOW, Activation
from ggufsmith.runtime.modules.layer import Layer
from ggufsmith.runtime.network import Network


def gemma2(file: Loader) -> Network:
    full = ropes.rope(file, "halves")
    local = ropes.rope(file, "halves", ropes.window_base(file))
    cap = file.get("attn_logit_softcapping", float, 50.0)

    def layer(block: Loader) -> Layer:
        window = parts.window_of(block, file.get("attention.sliding_window", int, 4096), period=2)
        rope = full if window == NO_WINDOW else local
        attention = parts.attention(block, rope, scale=_query_scale(block, 46), window=window, cap=cap)
        return parts.sandwich(block, attention, parts.mlp(block, Activation.GELU))

    logit_cap = file.get("final_logit_softcapping", float, 30.0)
    return parts.decoder(file, layer, output="never", embedding_scale=math.sqrt(file.width), logit_cap=logit_cap)


def gemma3(file: Loader) -> Network:
    full = ropes.rope(file, "halves")
    local = ropes.local_rope(file, full.head_size, 2 * len(full.frequencies))

    def layer(block: Loader) -> Layer:
        window = parts.window_of(block, file.get("attention.sliding_window", int, 0), period=6)
        rope = full if window == NO_WINDOW else local
        attention = parts.attention(block, rope, qk_norm=True, scale=_query_scale(block, 62), window=window)
        return parts.sandwich(block, attention, parts.mlp(block, Activation.GELU))

    logit_cap = file.get("final_logit_softcapping", float, 0.0)
    return parts.decoder(file, layer, embedding_scale=math.sqrt(file.width), logit_cap=logit_cap)


def _query_scale(block: Loader, wide_depth: int) -> float:
    """No key holds it. llama.cpp knows the largest model by its depth, and scales that one's queries by the width."""
    is_largest = block.size("block_count") == wide_depth
    size = block.width // parts.head_counts(block)[0] if is_largest else parts.head_size(block)
    return 1 / math.sqrt(max(1, size))
