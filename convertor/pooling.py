"""How an encoder's token states become one result, as its sentence-transformers files say."""

import json
from pathlib import Path

from gguf import PoolingType

from ggufsmith.core.errors import InputError, blame
from ggufsmith.core.files import read_json, read_text

_MODES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}


def pooling_type(folder: Path, is_reranker: bool) -> int:
    """The mean, where nothing says otherwise, as in sentence-transformers."""
    path, pooling = folder / "modules.json", PoolingType.MEAN
    if is_reranker or not path.exists():
        return int(PoolingType.RANK if is_reranker else pooling)
    with blame(path, KeyError, TypeError, ValueError, AttributeError):
        for module in json.loads(read_text(path)):
            kind = module["type"].rpartition(".")[2]
            if kind == "Pooling":
                pooling = _mode(folder / Path(module["path"]).name / "config.json")
            elif kind not in ("Transformer", "Normalize"):
                raise InputError(f"{path}: llama.cpp cannot run its {kind} module")
    return int(pooling)


def _mode(path: Path) -> PoolingType:
    settings = read_json(path)
    flags = [
        key.removeprefix("pooling_mode_") for key, on in settings.items() if key.startswith("pooling_mode_") and on
    ]
    mode = settings.get("pooling_mode") or "+".join(flags).removesuffix("_tokens").removesuffix("_token")
    if mode not in _MODES:
        raise InputError(f"{path}: llama.cpp has no {mode!r} pooling")
    return _MODES[mode]
