"""The `general.*` keys: what the model is called, its size, licence and ancestry."""

import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import yaml

from ggufsmith.convertor.family import Keys
from ggufsmith.convertor.location import Location
from ggufsmith.core.errors import InputError
from ggufsmith.core.files import read_text
from ggufsmith.core.model import Tensor, Value

log = logging.getLogger(__name__)

_SAMPLING: dict[str, Callable[[Any], Value]] = {"top_k": np.int32, "top_p": float, "min_p": float, "temperature": float}


def general_keys(location: Location, tensors: Mapping[str, Tensor], generation: Mapping[str, Any]) -> Keys:
    total = sum(tensor.size for tensor in tensors.values())
    card = gguf.Metadata.apply_metadata_heuristic(
        gguf.Metadata(),
        _front_matter(location.folder / "README.md"),
        {"_name_or_path": location.hub_id} if location.hub_id else {},
        Path(location.name),
        total,
    )
    # llama.cpp demands Phi-3's special tokens of any model with "phi3" or "phi-3" in its name.
    card.name = re.sub(r"(?i)(phi)-?3", r"\1 3", card.name or location.name)
    if card.size_label is None:
        active = sum(tensor.size // tensor.matrices for tensor in tensors.values())
        experts = max(tensor.matrices for tensor in tensors.values())
        card.size_label = gguf.size_label(total, active, 0, experts if experts > 1 else 0)

    writer = gguf.GGUFWriter(None, "")
    card.set_gguf_meta_model(writer)
    keys: Keys = {key: entry.value for key, entry in writer.kv_data[0].items() if key != "general.architecture"}
    for name, kind in _SAMPLING.items():
        if isinstance(value := generation.get(name), int | float) and 0 <= value < 1 << 31:
            keys["general.sampling." + name.replace("temperature", "temp")] = kind(value)
    return keys


def _front_matter(path: Path) -> dict[str, Any]:
    """The card's fields that hold text or a list of texts. A broken card does not stop a conversion."""
    if not path.is_file():
        return {}
    try:
        match = re.match(r"\s*---[ \t]*\n(.*?\n)---", read_text(path), re.DOTALL)
        fields = yaml.load(match[1].replace("\t", "  "), yaml.BaseLoader) if match else {}  # scalars stay text
    except (InputError, yaml.YAMLError, RecursionError) as error:
        log.warning("%s: its licence and base model are left out: %s", path, " ".join(str(error).split()))
        return {}
    lists = ("tags", "language", "base_model", "datasets", "license")
    return {
        key: value
        for key, value in (fields.items() if isinstance(fields, dict) else ())
        if (isinstance(value, str) and value not in ("", "null", "~"))
        or (key in lists and isinstance(value, list) and value and all(isinstance(v, str) for v in value))
    }
