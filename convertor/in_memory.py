"""A transformers or PEFT model in memory, saved to a temporary folder so that it converts as any checkpoint does."""

import copy
import shutil
import tempfile
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ggufsmith.convertor.conversion import Conversion, convert_checkpoint
from ggufsmith.convertor.lineage import inherited_card, licence_files
from ggufsmith.convertor.location import SMALL_FILES, locate
from ggufsmith.convertor.purpose import MODULE_FILES
from ggufsmith.convertor.vocab.reading import VOCABULARY_FILES
from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Bytes, Tensor


class _Scratch:
    """A folder that lasts as long as anything refers to it."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="ggufsmith-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)

    def read(self, tensor: Tensor, rows: slice) -> Bytes:
        return tensor.read(rows)


def convert_in_memory(given: Any, adapter_base: str | None, mtp: bool | None) -> Conversion:
    """`given` is a model, or a model and its tokenizer. Neither is changed."""
    model, tokenizer = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    if not (hasattr(model, "save_pretrained") and hasattr(model, "config")):
        raise InputError(f"a model is a path, a hub id, or a transformers or PEFT model, not {type(model).__name__}")
    loaded_from = str(model.config.name_or_path)
    is_adapted = hasattr(model, "merge_and_unload")
    try:
        origin = locate(loaded_from) if loaded_from else None
    except InputError:
        origin = None
    if origin is None and tokenizer is None:
        raise InputError("the model's own folder is not to be found, so give its tokenizer too: (model, tokenizer)")

    scratch = _Scratch()
    folder = scratch.path / ((origin.name if origin else model.config.model_type) + ("-lora" if is_adapted else ""))
    folder.mkdir()
    if origin:
        _copy_beside(origin.folder, folder, has_tokenizer=tokenizer is not None)
        (folder / "README.md").write_text(inherited_card(origin), "utf-8")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if is_adapted and getattr(model, "is_quantized", False):  # QLoRA merges into its base as that is stored
        _save_adapter(model, folder)
    else:
        (_merged(model) if is_adapted else model).save_pretrained(folder)

    conversion = convert_checkpoint(str(folder), True, adapter_base, mtp)
    tensors = {name: replace(t, read=partial(scratch.read, t)) for name, t in conversion.model.tensors.items()}
    return replace(conversion, model=replace(conversion.model, tensors=tensors, source=folder.name))


def _copy_beside(origin: Path, folder: Path, has_tokenizer: bool) -> None:
    """What a model in memory does not hold."""
    of_tokenizer = (*VOCABULARY_FILES, *(name for name in SMALL_FILES if "token" in name or "template" in name))
    for pattern in (*MODULE_FILES, *(() if has_tokenizer else (*of_tokenizer, "merges.txt"))):
        for path in origin.glob(pattern):
            (target := folder / path.relative_to(origin)).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)
    for path in licence_files(origin):
        shutil.copyfile(path, folder / path.name)


def _merged(model: Any) -> Any:
    """The copy is made on the host, since a GPU may have no room for it."""
    import torch

    on_host = {id(p): torch.nn.Parameter(p.detach().to("cpu", copy=True), False) for p in model.parameters()}
    return copy.deepcopy(model, on_host).merge_and_unload()


def _save_adapter(model: Any, folder: Path) -> None:
    model.save_pretrained(folder, selected_adapters=[model.active_adapter])
    for path in (folder / model.active_adapter).glob("*"):  # where any but the default one goes
        path.replace(folder / path.name)
