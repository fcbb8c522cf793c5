"""What `-t` asks for: presets, sizes, or the ladder that suits a model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Model
from ggufsmith.pipeline.output import listed, parse_size
from ggufsmith.pipeline.planning import tensor_bytes
from ggufsmith.quant.planning.presets import NAMED, Preset, find_preset, plan_types

ALL = "all"
_SIZE = re.compile(r"(?i)(\d+(?:\.\d+)?) *([kmgt])(i?)b?")
_NEAR = 1.03  # files closer in size than this are near-duplicates

# The most wanted first, each with the fewest weights at which a model is still of use in it.
_LADDER = {
    **dict.fromkeys(("Q4_K_M", "Q8_0", "Q6_K", "Q5_K_M", "IQ4_XS", "Q3_K_M", "Q4_K_S", "IQ3_M", "Q3_K_L", "IQ3_XS"), 0),
    **dict.fromkeys(("Q4_K_L", "Q5_K_L", "Q6_K_L"), 0),
    **dict.fromkeys(("IQ3_XXS", "IQ2_M", "Q2_K"), 1e9),
    **dict.fromkeys(("IQ2_S", "IQ2_XS", "IQ2_XXS"), 6e9),
    **dict.fromkeys(("IQ1_M", "IQ1_S"), 60e9),
}


@dataclass(frozen=True)
class Target:
    label: str  # in the file's name
    preset: Preset | None
    size: int | None = None


def checked_labels(given: str | Sequence[str]) -> list[str]:
    """Each once, as it is spelled in a file's name. Any text may hold several, with commas between."""
    words = (word.strip() for text in listed(given) for word in str(text).split(","))
    if not (labels := list(dict.fromkeys(map(_label, filter(None, words))))):
        raise InputError("a release needs at least one preset")
    return labels


def targets_of(labels: list[str], model: Model) -> list[Target]:
    every = dict.fromkeys(name for label in labels for name in (ladder(model) if label == ALL else [label]))
    return [Target(name, NAMED.get(name), None if name in NAMED else parse_size(name)) for name in every]


def ladder(model: Model) -> list[str]:
    """Smallest first."""
    sizes = dict[str, int]()
    for name, least in _LADDER.items():
        size = tensor_bytes(model, plan_types(model, NAMED[name], imatrix=True))
        if model.parameters >= least and all(max(size / other, other / size) >= _NEAR for other in sizes.values()):
            sizes[name] = size
    return sorted(sizes, key=sizes.__getitem__)


def _label(word: str) -> str:
    if size := _SIZE.fullmatch(word):
        return f"{size[1]}{size[2].upper()}{size[3].lower()}B"
    try:
        return ALL if word.lower() == ALL else find_preset(word).name
    except InputError as error:
        raise InputError(f"{error}, {ALL}, or a size such as 12GB") from error
