"""A checkpoint as a lazy `Model`, whose tensors keep their source types."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gguf import PoolingType

from ggufsmith.convertor import prediction, ranking
from ggufsmith.convertor.card import general_keys
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.family import Difference, Keys
from ggufsmith.convertor.fields import common_keys, is_causal, settle_fields
from ggufsmith.convertor.folders import Folders
from ggufsmith.convertor.location import SMALL_FILES, Location, fetch_weights, locate, remote_dtypes
from ggufsmith.convertor.purpose import Purpose, read_purpose
from ggufsmith.convertor.recognition import WRAPPER_DROPPED, WRAPPER_PREFIXES, Recognised, recognise
from ggufsmith.convertor.rope import rope_corrections, rope_differences
from ggufsmith.convertor.vocab.tokenizer import SourceTokenizer, read_tokenizer
from ggufsmith.convertor.weights import adapter as peft
from ggufsmith.convertor.weights import fp8
from ggufsmith.convertor.weights.checkpoint import Checkpoint
from ggufsmith.convertor.weights.files import Stored, read_weights, weight_files
from ggufsmith.convertor.weights.quantized import is_labelled, refuse_quantized
from ggufsmith.convertor.weights.streamed import stream_weights
from ggufsmith.core.errors import MALFORMED, InputError, blame
from ggufsmith.core.files import read_json
from ggufsmith.core.hub_ranges import Streamer
from ggufsmith.core.model import Model, Tensor

log = logging.getLogger(__name__)

_ALWAYS_DROPPED = {r"(.*\.)?rotary(_pos)?_emb\.(inv_freq|cos_cached|sin_cached)": "rope is computed at run time"}


@dataclass(frozen=True)
class Conversion:
    model: Model
    location: Location
    base: Location  # another only for an adapter
    folders: Folders
    tokenizer: SourceTokenizer
    purpose: Purpose
    differences: list[Difference]
    corrections: Mapping[str, Any]  # to the config, that make transformers read it as it was read here
    answers: tuple[int, int | None] | None  # the tokens whose logits a ranking decoder compares
    has_fp8: bool


@dataclass(frozen=True)
class _Weights:
    config: Config  # with the vocabulary's size and the prediction head as they are stored
    tensors: dict[str, Tensor] = field(default_factory=dict)
    files: tuple[Path, ...] = ()
    base_rows: int | None = None  # of the embedding, before an adapter adds any
    has_fp8: bool = False


def convert_checkpoint(
    source: str, weights: bool = True, adapter_base: str | None = None, mtp: bool | None = None, stream: bool = False
) -> Conversion:
    """`source` is a folder or a hub id. Without `weights`, none are read or downloaded.

    `mtp` keeps a multi-token prediction head or leaves it out. By default, it is kept if llama.cpp can load it.
    With `stream`, weights that are only on the hub are read there.
    What the small files rule out is refused before any weights are downloaded.
    """
    location = base = locate(source)
    if adapter := _adapter_config(location.folder):
        base = locate(adapter_base or _base_of(adapter))
    elif adapter_base:
        raise InputError(f"{source}: a base was given, and this is not a PEFT adapter")
    folders = Folders(tuple(dict.fromkeys((location.folder, base.folder))))
    with blame(f"{folders.file('config.json')}: a value is of the wrong kind", *MALFORMED):
        found = recognise(folders.holding("config.json"))
        family = found.family
        purpose = read_purpose(folders, location.name, found.family, found.config)
        found = replace(found, config=found.config.changed({"is_reranker": purpose.pooling == PoolingType.RANK}))
        _architecture_keys(found, purpose, found.config)  # these two only for what they refuse
        _differences(found, purpose, found.config)

    if not base.has_weights:
        if is_labelled(found.config):
            refuse_quantized(found.config, remote_dtypes(base))
        if weights:
            read_tokenizer(source, folders, family, purpose, found.config)
    read = _Weights(prediction.settled(family, found.config, None, mtp))
    is_streamed = stream and not base.has_weights
    if weights:
        if adapter:
            fetch_weights(location)
        read = _read_weights(source, *_weight_files(base, is_streamed), found, purpose, adapter, mtp)
    tokenizer = read_tokenizer(source, folders, family, purpose, read.config)
    tensors = read.tensors
    answers = None
    if purpose.pooling == PoolingType.RANK and not (family.is_encoder or purpose.has_classifier):
        answers = ranking.answer_ids(purpose, tokenizer.vocabulary, read.config)

    metadata: Keys = {"general.architecture": family.architecture, "general.type": "model"}
    if weights:
        _settle_head(tensors, purpose, answers, family.needs_output)
        metadata |= general_keys(location, tensors, folders.merged_json("generation_config.json"))
    metadata |= _architecture_keys(found, purpose, read.config) | tokenizer.keys
    with blame(f"{source}: a value in its tokenizer files is of the wrong kind", *MALFORMED):
        for value in metadata.values():  # JSON can spell half a character
            "".join(value if isinstance(value, list | str) else ()).encode(errors="surrogateescape")

    differences = _differences(found, purpose, read.config) + tokenizer.differences
    if found.text_only:
        senses = "vision and audio" if found.config.get("audio_config") else "vision"
        differences.append(Difference(f"text only: the {senses} parts of this model are left out"))
    if weights:
        settle_fields(read.config, found.stated)
        for difference in differences:
            log.warning("%s: %s", source, difference.text)
    small = (path for folder in folders.paths for pattern in SMALL_FILES for path in folder.glob(pattern))
    model = Model(metadata, tensors, source, (*read.files, *small), is_streamed)
    corrections = rope_corrections(found.config) | ({"vocab_size": read.base_rows} if read.base_rows else {})
    if not (family.is_encoder or is_causal(found.config)):
        corrections["is_causal"] = False
    return Conversion(
        model, location, base, folders, tokenizer, purpose, differences, corrections, answers, read.has_fp8
    )


def _architecture_keys(found: Recognised, purpose: Purpose, config: Config) -> Keys:
    family = found.family
    keys = family.keys(config) | common_keys(family, config) | prediction.keys(family, config)
    if not purpose.generates:
        keys["pooling_type"] = int(purpose.pooling)
    if purpose.pooling == PoolingType.RANK and not family.is_encoder:
        keys["classifier.output_labels"] = ranking.LABELS
    return {f"{family.architecture}.{key}": value for key, value in keys.items()}


def _differences(found: Recognised, purpose: Purpose, config: Config) -> list[Difference]:
    own = found.family.differences(config) + prediction.differences(found.family, config)
    return own + rope_differences(config) + purpose.differences


def _weight_files(location: Location, is_streamed: bool) -> tuple[list[Path], Iterable[Mapping[str, Stored]]]:
    """Those that are on this machine, and each file's tensors."""
    if is_streamed:
        return [], stream_weights(Streamer(str(location.hub_id), str(location.revision)), location.folder)
    fetch_weights(location)
    files = [location.folder / name for name in weight_files(location.folder)]
    return files, [read_weights(path) for path in files]


def _read_weights(
    source: str,
    files: list[Path],
    stored: Iterable[Mapping[str, Stored]],
    found: Recognised,
    purpose: Purpose,
    adapter: Config | None,
    mtp: bool | None,
) -> _Weights:
    family = found.family
    config = found.config
    checkpoint = Checkpoint(stored, source, (*family.prefixes, *(WRAPPER_PREFIXES if found.text_only else ())))
    refuse_quantized(config, {name: stored.dtype for name, stored in checkpoint.left.items()})
    has_fp8 = any(stored.dtype.startswith("F8") for stored in checkpoint.left.values())
    fp8.apply_scales(checkpoint, config)
    base_rows = checkpoint.rows_of(family.embedding)
    if adapter:
        files.append(peft.merge_adapter(checkpoint, adapter, family.embedding, bool(config.get("tie_word_embeddings"))))
    config = config.changed({"vocab_size": checkpoint.rows_of(family.embedding) or config.get("vocab_size")})
    config = prediction.settled(family, config, checkpoint, mtp)
    if purpose.has_classifier or purpose.pooling not in (PoolingType.NONE, PoolingType.RANK):
        config = config.changed({"tie_word_embeddings": True})  # it gives no logits, so it need not store a head
    tensors = dict(family.tensors(config, checkpoint))
    if purpose.has_classifier:
        tensors["cls.output.weight"] = ranking.classifier_head(checkpoint.take(ranking.CLASSIFIER), config)
    checkpoint.settle(
        _ALWAYS_DROPPED | fp8.DROPPED | dict(family.dropped) | (WRAPPER_DROPPED if found.text_only else {})
    )
    return _Weights(config, tensors, tuple(files), base_rows, has_fp8)


def _settle_head(
    tensors: dict[str, Tensor], purpose: Purpose, answers: tuple[int, int | None] | None, needs_output: bool
) -> None:
    table = tensors["token_embd.weight"]
    if answers:
        tensors["cls.output.weight"] = ranking.head_of(tensors.get("output.weight", table), *answers)
    if needs_output:
        tensors.setdefault("output.weight", table)
    elif not purpose.generates and "output.weight" in tensors:
        del tensors["output.weight"]
        log.debug("dropped the output matrix: this model gives no logits")


def _adapter_config(folder: Path) -> Config | None:
    path = folder / peft.CONFIG
    return Config(read_json(path), str(path), folder) if path.exists() else None


def _base_of(adapter: Config) -> str:
    if not (name := adapter.get("base_model_name_or_path")):
        adapter.refuse("it names no base model; give one with --adapter-base")
    return f"{name}@{adapter.get('revision')}" if adapter.get("revision") else str(name)
