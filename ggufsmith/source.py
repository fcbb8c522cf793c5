"""Opens whatever a user calls a model, and the texts that run on it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ggufsmith import data
from ggufsmith.core.errors import InputError
from ggufsmith.core.files import StrPath
from ggufsmith.core.model import Ints, Model
from ggufsmith.core.shards import SHARD_ENDING, read_model
from ggufsmith.defaults import CONTEXT
from ggufsmith.quant.formats import FORMATS
from ggufsmith.quant.tensors import checked, widened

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
    return re.sub(r"[^\w.+-]+", "-", name).strip(".-").encode()[:120].decode(errors="ignore") or "model"


def model_name(file: Path) -> str:
    return plain_name(re.sub(r"(?i)[-._](bf16|fp?16|fp?32)$", "", SHARD_ENDING.sub("", file.stem)))


def open_source(source: StrPath, adapter_base: StrPath | None = None, weights: bool = True) -> Source:
    """Without `weights`, a checkpoint's are neither read nor downloaded."""
    path = Path(source)
    if path.is_file() or (path.suffix.lower() == ".gguf" and not path.is_dir()):
        return Source(read_model(path), model_name(path), None)
    from ggufsmith.convertor.conversion import convert_checkpoint

    conversion = convert_checkpoint(str(source), weights, None if adapter_base is None else str(adapter_base))
    return Source(conversion.model, plain_name(conversion.location.name), conversion)


def weights_of(source: Source, full_precision: bool = False) -> Model:
    """The model, with its weights checked as they are read."""
    model = source.model
    if not model.tensors or str(model.metadata.get("general.type")) == "imatrix":
        raise InputError(f"{model.source}: holds no model weights")
    for name, tensor in model.tensors.items():
        if full_precision and tensor.type in FORMATS:
            raise InputError(f"{model.source}: already quantized ({name} is {tensor.type.name}); use its source")
    return widened(checked(model)) if source.conversion else checked(model)


def chunks_for(model: Model, path: Path, context: int | None, count: int | None, parse_special: bool = False) -> Ints:
    """A model with learned positions gets no longer a default context than it has positions."""
    from ggufsmith.runtime.chunks import cut_chunks, texts_in
    from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer

    if context is None:
        positions = model.tensors.get("position_embd.weight")
        context = min(CONTEXT, positions.rows) if positions else CONTEXT
    tokenizer, framed = Tokenizer(model), not model.get(".attention.causal", bool, True)
    return cut_chunks(tokenizer, texts_in(path, model, tokenizer, parse_special), path, context, count, framed)
