"""Rope's frequencies, by llama.cpp's scaling rules."""

import math
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ggufsmith.core.model import Ints
from ggufsmith.runtime.architectures.loader import Loader
from ggufsmith.runtime.architectures.parts import head_size
from ggufsmith.runtime.modules.rope import Rope

Sections = Literal["in turn", "interleaved"]  # how rope's pairs are shared among an image's axes

_CONTEXT_STEP = 256  # LongRoPE switches on the context that llama.cpp allocates, which is a multiple of this
_YARN_TURNS = (32, 1)  # pairs that turn more often than the first in the trained context are not stretched
_LARGEST_HEAD = 1 << 16


def rope(
    file: Loader,
    pairing: Literal["pairs", "halves"],
    base: float | None = None,
    size: int | None = None,
    sections: Sections | None = None,
) -> Rope:
    """`base` and `size`, of a head, stand in for the file's."""
    size = size or head_size(file)
    base = file.get("rope.freq_base", float, 1e4) if base is None else base
    frequencies = _frequencies(file, base, file.get("rope.dimension_count", int, size), size)
    trained = file.get("rope.scaling.original_context_length", int, 0) or file.size("context_length")
    allocated = file.length + -file.length % _CONTEXT_STEP
    divisors = {
        name: file.optional(f"rope_{name}.weight", len(frequencies))
        for name in ("freqs", "factors_long", "factors_short")
    }
    if chosen := divisors["freqs"] or divisors["factors_long" if allocated > trained else "factors_short"]:
        frequencies /= chosen.values
    stretched = np.ones(len(frequencies))
    gain = file.get("rope.scaling.attn_factor", float, 1.0)
    if is_yarn(file):
        stretched = _yarn_ramp(len(frequencies), base, trained)
        gain *= yarn_gain(file)
    frequencies *= 1 - stretched + stretched / stretch(file)
    if sections:
        frequencies[_still_pairs(file, sections, len(frequencies))] = 0
    return Rope(tuple(frequencies.tolist()), gain, size, pairing == "halves")


def local_rope(file: Loader, size: int, dimensions: int) -> Rope:
    """Gemma's for layers with a window, which no scaling touches."""
    frequencies = _frequencies(file, file.get("rope.freq_base_swa", float, 1e4), dimensions, size)
    return Rope(tuple(frequencies.tolist()), file.get("rope.scaling.attn_factor", float, 1.0), size, halves=True)


def window_base(file: Loader) -> float:
    return file.get("rope.freq_base_swa", float, file.get("rope.freq_base", float, 1e4))


def is_yarn(file: Loader) -> bool:
    return _scaling(file) == "yarn"


def yarn_gain(file: Loader, multiplier: float = 0.1) -> float:
    return 1 + multiplier * math.log(max(stretch(file), 1))


def stretch(file: Loader) -> float:
    factor = file.get("rope.scaling.factor", float, file.get("rope.scale_linear", float, 0.0))
    return factor if _scaling(file) != "none" and factor > 0 else 1.0


def _scaling(file: Loader) -> str:
    if (scaling := file.get("rope.scaling.type", str, "linear")) not in ("none", "linear", "yarn", "longrope"):
        file.refuse(f"cannot run {scaling} rope")
    return scaling


def _frequencies(file: Loader, base: float, dimensions: int, size: int) -> NDArray[np.float64]:
    if not (base > 1 and 2 <= dimensions <= size <= _LARGEST_HEAD) or dimensions % 2:
        file.refuse(f"cannot run a rope of base {base} on {dimensions} of a head's {size} dimensions")
    return np.asarray(base ** (-2 * np.arange(dimensions // 2) / dimensions), float)


def _yarn_ramp(pairs: int, base: float, trained: int) -> NDArray[np.float64]:
    fast, slow = (pairs * math.log(trained / (2 * math.pi * turns)) / math.log(base) for turns in _YARN_TURNS)
    low = max(0, math.floor(fast))
    high = min(2 * pairs - 1, math.ceil(slow))
    return np.asarray(np.clip((np.arange(pairs) - low) / max(0.001, high - low), 0, 1), float)


def _still_pairs(file: Loader, order: Sections, pairs: int) -> Ints:
    """Rope in sections has four axes. Text moves along the first three, so the pairs of the fourth do not turn."""
    sections = file.get("rope.dimension_sections", np.ndarray)
    if sections.shape != (4,) or sections.dtype.kind not in "iu" or sections.min() < 0 or not sections[:3].any():
        file.refuse("its rope sections are not four counts")
    sectors = np.arange(pairs) % sections.sum(dtype=np.int64)
    if order == "interleaved":
        return np.flatnonzero(sectors // 3 >= sections[sectors % 3])
    return np.flatnonzero(sectors >= sections[:3].sum(dtype=np.int64))
