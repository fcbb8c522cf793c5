"""Rotary position settings, in either of the forms that transformers writes."""

import numpy as np

from ggufsmith.convertor.config import Config
from ggufsmith.convertor.family import Keys, Tensors
from ggufsmith.core.model import Tensor

# llama.cpp reads no key for these, and computes with the values given here.
_YARN_FIXED = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}


def _settings(config: Config) -> tuple[str, Config]:
    section = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    inherited = {
        "rope_theta": config.get("rope_theta", 10000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": config.get("max_position_embeddings"),
    }
    rope = Config({**inherited, **section.values}, section.source)
    return rope.get("rope_type", rope.get("type", "default")), rope


def rope_keys(config: Config, head_size: int) -> Keys:
    kind, rope = _settings(config)
    rope.require("partial_rotary_factor", 1)
    keys: Keys = {"rope.dimension_count": head_size, "rope.freq_base": rope.real("rope_theta")}
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.real("factor")}
    elif kind not in ("default", "llama3"):
        rope.refuse(f"llama.cpp has no {kind!r} rope scaling for this model")
    if kind == "yarn":
        for key, value in _YARN_FIXED.items():
            rope.require(key, value)
        keys["rope.scaling.original_context_length"] = rope.size("original_max_position_embeddings")
    return keys


def rope_tensors(config: Config, head_size: int) -> Tensors:
    """Llama 3's scaling is a divisor for each frequency."""
    kind, rope = _settings(config)
    if kind == "llama3":
        wavelengths = 2 * np.pi * rope.real("rope_theta") ** (np.arange(0, head_size, 2) / head_size)
        turns = rope.size("original_max_position_embeddings") / wavelengths
        kept = np.interp(turns, [rope.real("low_freq_factor"), rope.real("high_freq_factor")], [0, 1])
        yield "rope_freqs.weight", Tensor.from_floats(1 / ((1 - kept) / rope.real("factor") + kept))
