"""Opens whatever a user calls a model, and the texts that run on it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ggufsmith import data
from ggufsmith.core.errors import InputError
from ggufsmith.core.files import StrPath
from ggufsmith.core.model import Ints, Model
from ggufsmith.core.reader import read_gguf
from ggufsmith.defaults import CONTEXT
from ggufsmith.quant.codec import FLOAT_TYPES
from ggufsmith.quant.tensors import checked

if TYPE_CHECKING:
    from ggufsmith.convertor.conversion import Conversion

CALIBRATION_TEXT = Path(data.__file__).with_name("calibration.txt")
EVALUATION_TEXT = Path(data.__file__).with_name("evaluation.txt")


@dataclass(frozen=True)
class Source:
    model: Model
    name: str  # safe in a file name and in Markdown
    conversion: "Conversion | None"  # None for a GGUF file


def plain_name(name: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", name).strip(".-") or "model"


def open_source(source: StrPath, adapter_base: StrPath | None = None, weights: bool = True) -> Source:
    """Without `weights`, a checkpoint's are neither read nor downloaded."""
    path = Path(source)
    if path.is_file() or (path.suffix.lower() == ".gguf" and not path.is_dir()):
        name = re.sub(r"(?i)[-._](bf16|fp?16|fp?32)$", "", path.stem)
        return Source(read_gguf(path), plain_name(name), None)
    from ggufsmith.convertor.conversion import convert_checkpoint

    conversion = convert_checkpoint(str(source), weights, None if adapter_base is None else str(adapter_base))
    return Source(conversion.model, plain_name(conversion.location.name), conversion)


def weights_of(source: Source, full_precision: bool = False) -> Model:
    """The model, with its weights checked as they are read."""
    model = source.model
    if int(model.metadata.get("split.count", 1)) > 1:  # type: ignore[arg-type]
        raise InputError(f"{model.source}: one part of a split model; merge the parts with llama-gguf-split")
    if not model.tensors or model.metadata.get("general.type") == "imatrix":
        raise InputError(f"{model.source}: holds no model weights")
    for name, tensor in model.tensors.items():
        if full_precision and tensor.type not in FLOAT_TYPES:
            raise InputError(f"{model.source}: already quantized ({name} is {tensor.type.name}); use its source")
    return checked(model)


def chunks_for(model: Model, path: Path, context: int | None, count: int | None) -> Ints:
    """A model with learned positions gets no longer a default context than it has positions."""
    from ggufsmith.runtime.chunks import read_chunks
    from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer

    if context is None:
        positions = model.tensors.get("position_embd.weight")
        context = min(CONTEXT, positions.rows) if positions else CONTEXT
    return read_chunks(Tokenizer(model), path, context, count, framed=not model.get(".attention.causal", bool, True))
