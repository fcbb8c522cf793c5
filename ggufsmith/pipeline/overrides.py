"""Changes to a model's metadata, as `KEY=VALUE` or llama.cpp's `KEY=TYPE:VALUE`."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from ggufsmith.core.errors import InputError, blame
from ggufsmith.core.files import read_json, read_text
from ggufsmith.core.marks import USER_KEYS
from ggufsmith.core.model import Model, Value

_EXAMPLES: dict[str, Value] = {"int": 0, "float": 0.0, "bool": False, "str": "", "strings": []}
_FLAGS = {"true": True, "false": False, "1": True, "0": False}


def parse_overrides(texts: Iterable[str], metadata: Mapping[str, Value]) -> dict[str, Value]:
    """A key that the model has keeps its type, since llama.cpp converts none. A new one is text by default."""
    overrides = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not (key.strip() and equals):
            raise InputError(f"cannot read {text!r}: write KEY=VALUE, or KEY=TYPE:VALUE with {', '.join(_EXAMPLES)}")
        key = key.strip()
        (kind, colon, rest) = value.partition(":")
        stated = _EXAMPLES.get(kind) if colon else None
        like = metadata.get(key, "" if stated is None else stated)
        if stated is not None and _kind(stated) != _kind(like):
            raise InputError(f"{key} holds {_kind(like)}, not {kind}; to change its type, also remove it")
        with blame(f"{key}: cannot hold {value!r}", ValueError, OverflowError, TypeError, RecursionError):
            overrides[key] = _parsed(value if stated is None else rest, like)
    return overrides


def read_template(path: Path) -> str:
    """From a Jinja file, or a JSON file with a `chat_template` field."""
    template = read_json(path).get("chat_template") if path.suffix.lower() == ".json" else read_text(path)
    if not isinstance(template, str):
        raise InputError(f"{path}: has no chat_template field that holds one template")
    check_syntax(str(path), template)
    return template


def check_syntax(source: str, template: str) -> None:
    from ggufsmith.core.jinja import sandbox

    sandbox.turn_endings(source, template, {"bos_token": "", "eos_token": ""})


def with_metadata(model: Model, metadata: Mapping[str, Value]) -> Model:
    """Refuses a change that would stop llama.cpp from loading a model that it loads now.

    The changed keys are recorded, so that `verify` can tell them from faults.
    """
    from ggufsmith.checks.keys import differing_keys
    from ggufsmith.checks.loader import check_loader

    if any(key.startswith("split.") for key in metadata.keys() - model.metadata.keys()):
        raise InputError("the split keys are set by splitting, not by hand")
    marked = {*model.get(USER_KEYS, list, []), *differing_keys(replace(model, metadata=metadata), model)}
    changed = replace(model, metadata={**metadata, USER_KEYS: sorted(marked)} if marked else metadata)
    if (after := check_loader(changed)).status == "failed" and check_loader(model).status != "failed":
        raise InputError(f"{model.source}: llama.cpp would not load it after this change: {after.detail}")
    return changed


def _kind(value: Value) -> str:
    if isinstance(value, list | np.ndarray):
        return "strings" if isinstance(value, list) else "numbers"
    return type(value.item() if isinstance(value, np.generic) else value).__name__


def _parsed(text: str, like: Value) -> Value:
    if isinstance(like, str):
        return text
    if isinstance(like, bool):
        if text.strip().lower() not in _FLAGS:
            raise ValueError("write true or false")
        return _FLAGS[text.strip().lower()]
    if isinstance(like, list | np.ndarray):
        kinds = (str,) if isinstance(like, list) else (int, float) if like.dtype.kind == "f" else (int,)
        if not (isinstance(items := json.loads(text), list) and all(isinstance(item, kinds) for item in items)):
            raise ValueError(f"write a JSON list of {_kind(like)}")
        return items if isinstance(like, list) else np.array(items, like.dtype)
    if _kind(like) == "int":
        return type(like)(int(text)) if isinstance(like, np.generic) else int(np.uint32(int(text)))
    if not (math.isfinite(number := float(text)) and abs(number) < 3.4e38):
        raise ValueError("it is not a finite number")
    return type(like)(number) if isinstance(like, np.generic) else number
