"""Opens whatever a user calls a model, and the texts that run on it."""

import logging
import os
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from ggufsmith.core.errors import InputError, blame
from ggufsmith.core.files import StrPath
from ggufsmith.core.hub_files import find_hub_file, names_hub_file
from ggufsmith.core.model import Ints, Model
from ggufsmith.core.predictors import without_predictors
from ggufsmith.core.shards import SHARD_ENDING, read_model
from ggufsmith.defaults import CALIBRATION_TOKENS, CONTEXT
from ggufsmith.quant.formats.table import FORMATS
from ggufsmith.quant.planning.roles import is_native
from ggufsmith.quant.tensors import checked, widened

if TYPE_CHECKING:
    from ggufsmith.convertor.conversion import Conversion
    from ggufsmith.runtime.evaluation.agreement import PairEncoder

log = logging.getLogger(__name__)

_PASSAGE = 64


class Pretrained(Protocol):
    """A model or tokenizer of transformers or PEFT."""

    def save_pretrained(self, *arguments: Any, **options: Any) -> Any: ...


AnyModel = StrPath | Pretrained | tuple[Pretrained, Pretrained]  # the pair is a model and its tokenizer


@dataclass(frozen=True)
class Source:
    model: Model
    name: str  # safe in a file name and in Markdown
    conversion: "Conversion | None"  # None for a GGUF file

    @cached_property
    def pair_encoder(self) -> "PairEncoder | None":
        """How an encoder's own tokenizer frames a query and a document."""
        if not (self.conversion and self.model.architecture == "bert"):
            return None
        tokenizer = self.conversion.tokenizer
        if tokenizer.vocabulary.pair_encoder is None:
            return None
        encode = tokenizer.vocabulary.pair_encoder()
        if "token_type_ids" in tokenizer.settings.values.get("model_input_names", ["token_type_ids"]):
            return encode
        return lambda query, document: (encode(query, document)[0], [])


def plain_name(name: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", name).strip(".-").encode()[:120].decode(errors="ignore") or "model"


def model_name(file: Path) -> str:
    return plain_name(re.sub(r"(?i)[-._](bf16|fp?16|fp?32)$", "", SHARD_ENDING.sub("", file.stem)))


def open_source(
    source: AnyModel,
    adapter_base: StrPath | None = None,
    mtp: bool | None = None,
    weights: bool = True,
    stream: bool = False,
) -> Source:
    """`mtp` keeps prediction heads or leaves them out. Without `weights`, a checkpoint's are not read or downloaded.

    With `stream`, a hub checkpoint's weights are read by ranges, and not stored.
    """
    base = None if adapter_base is None else str(adapter_base)
    if not isinstance(source, str | os.PathLike):
        from ggufsmith.convertor.in_memory import convert_in_memory

        conversion = convert_in_memory(source, base, mtp)
    elif _is_gguf(source):
        if stream and names_hub_file(os.fspath(source)):
            raise InputError(f"{source}: a GGUF file cannot be streamed, but the checkpoint that it came from can")
        model = open_gguf(source)
        return Source(without_predictors(model) if mtp is False else model, model_name(model.files[0]), None)
    else:
        from ggufsmith.convertor.conversion import convert_checkpoint

        conversion = convert_checkpoint(str(source), weights, base, mtp, stream)
    return Source(conversion.model, plain_name(conversion.location.name), conversion)


def open_gguf(file: StrPath) -> Model:
    """A file here, or one on the hub."""
    if not names_hub_file(name := os.fspath(file)):
        return read_model(Path(file))
    return replace(read_model(find_hub_file(name).download()), source=name)


def _is_gguf(source: StrPath) -> bool:
    with blame(os.fspath(source)[:100], OSError, ValueError):
        path = Path(source)
        return path.is_file() or (path.suffix.lower() == ".gguf" and not path.is_dir()) or names_hub_file(str(source))


def weights_of(source: Source, full_precision: bool = False) -> Model:
    """The model, with its weights checked as they are read."""
    model = source.model
    if not model.tensors or str(model.metadata.get("general.type")) == "imatrix":
        raise InputError(f"{model.source}: holds no model weights")
    for name, tensor in model.tensors.items():
        if full_precision and tensor.type in FORMATS and not is_native(model, name):
            raise InputError(f"{model.source}: already quantized ({name} is {tensor.type.name}); use its source")
    return widened(checked(model)) if source.conversion else checked(model)


def chunks_for(
    model: Model,
    path: Path,
    context: int | None,
    count: int | None,
    parse_special: bool = False,
    budget: int | None = None,
) -> Ints:
    """The first `count` chunks, or else a `budget` of tokens from all over the text, or else all of it.

    A model with learned positions gets no longer a default context than it has positions.
    """
    from ggufsmith.runtime.architectures import generates
    from ggufsmith.runtime.evaluation.chunks import cut_chunks, evenly, texts_in
    from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer

    if context is None:
        positions = model.tensors.get("position_embd.weight")
        context = min(CONTEXT, positions.rows) if positions else CONTEXT
    tokenizer = Tokenizer(model)
    budget = budget if count is None else None
    texts = texts_in(path, model, tokenizer, parse_special, budget and max(budget, context))
    chunks = cut_chunks(tokenizer, texts, path, context, count, framed=not generates(model))
    if budget and chunks.size > max(budget, context):
        return chunks[evenly(range(len(chunks)), max(1, budget // context))]
    return chunks


def calibration_chunks(model: Model, path: Path, context: int | None, count: int | None, parse_special: bool) -> Ints:
    chunks = chunks_for(model, path, context, count, parse_special, CALIBRATION_TOKENS)
    if count is None and chunks.size + chunks.shape[1] > CALIBRATION_TOKENS:
        log.info("%s: %d chunks are taken from all over it; --chunks sets another number", path.name, len(chunks))
    return chunks


def evaluation_chunks(model: Model, text: Path, context: int | None, count: int | None) -> Ints:
    """A pooled model's are short passages by default, so that there are many to rank."""
    from ggufsmith.runtime.architectures import gives_logits

    if gives_logits(model):
        return chunks_for(model, text, context, count)
    context = min(_PASSAGE, model.get(".context_length", int)) if context is None else context
    if len(ids := chunks_for(model, text, context, count)) < 3:
        raise InputError(f"{model.source}: an encoder is judged on at least 3 chunks, and there are {len(ids)}")
    return ids
