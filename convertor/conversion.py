"""A checkpoint as a lazy `Model`, whose tensors keep their source types."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from ggufsmith.convertor.card import general_keys
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.family import Difference, Keys
from ggufsmith.convertor.location import SMALL_FILES, Location, locate
from ggufsmith.convertor.recognition import WRAPPER_DROPPED, WRAPPER_PREFIXES, Recognised, check_supported, recognise
from ggufsmith.convertor.rope import rope_differences
from ggufsmith.convertor.vocab.export import stop_ids, tokenizer_keys
from ggufsmith.convertor.vocab.reading import VOCABULARY_FILES, read_vocabulary
from ggufsmith.convertor.vocab.settings import Settings
from ggufsmith.convertor.vocab.vocabulary import Vocabulary
from ggufsmith.convertor.weights import adapter as peft
from ggufsmith.convertor.weights import fp8
from ggufsmith.convertor.weights.checkpoint import Checkpoint
from ggufsmith.convertor.weights.files import weight_files
from ggufsmith.core.errors import MALFORMED, InputError, blame
from ggufsmith.core.files import read_json, read_optional_json
from ggufsmith.core.model import Model, Tensor

log = logging.getLogger(__name__)

_ALWAYS_DROPPED = {r"(.*\.)?rotary(_pos)?_emb\.(inv_freq|cos_cached|sin_cached)": "rope is computed at run time"}


@dataclass(frozen=True)
class Conversion:
    model: Model
    location: Location
    base: Location  # another only for an adapter
    vocabulary: Vocabulary
    settings: Settings
    stops: list[int]  # the tokens on which the source ends generation
    differences: list[Difference]
    has_fp8: bool


def convert_checkpoint(source: str, weights: bool = True, adapter_base: str | None = None) -> Conversion:
    """`source` is a folder or a hub id. Without `weights`, none are read or downloaded."""
    location = base = locate(source, check_supported, weights)
    if adapter := _adapter_config(location.folder):
        base = locate(adapter_base or _base_of(adapter), check_supported, weights)
    elif adapter_base:
        raise InputError(f"{source}: a base was given, and this is not a PEFT adapter")
    found, folders = recognise(base.folder), (location.folder, base.folder)
    generation = read_optional_json(base.folder / "generation_config.json")
    generation |= read_optional_json(location.folder / "generation_config.json")

    metadata: Keys = {"general.architecture": found.family.architecture, "general.type": "model"}
    read = _read_weights(source, found, adapter) if weights else _Weights(found.config)
    if weights:
        metadata |= general_keys(location, read.tensors, generation)
    family, config = found.family, read.config

    folder = next((f for f in folders if any(any(f.glob(name)) for name in VOCABULARY_FILES)), base.folder)
    with blame(f"{source}: a value in its tokenizer files is of the wrong kind", *MALFORMED):
        settings, rows = Settings.read(folder, family.dialect), config.size("vocab_size")
        vocabulary = read_vocabulary(folder, settings, rows)
        stops = stop_ids(vocabulary, settings, config, generation)
        metadata |= {f"{family.architecture}.{key}": value for key, value in family.keys(config).items()}
        metadata |= tokenizer_keys(vocabulary, settings, config, stops, rows)
        for value in metadata.values():  # JSON can spell half a character
            "".join(value if isinstance(value, list | str) else ()).encode(errors="surrogateescape")

    differences = family.differences(config) + rope_differences(config)
    if found.text_only:
        differences.append(Difference("text only: the vision parts of this model are left out"))
    for difference in differences if weights else ():
        log.warning("%s: %s", source, difference.text)
    files = (*read.files, *(path for folder in folders for pattern in SMALL_FILES for path in folder.glob(pattern)))
    model = Model(metadata, read.tensors, source, files)
    return Conversion(model, location, base, vocabulary, settings, stops, differences, read.has_fp8)


@dataclass(frozen=True)
class _Weights:
    config: Config  # an adapter may bring a larger vocabulary
    tensors: dict[str, Tensor] = field(default_factory=dict)
    files: tuple[Path, ...] = ()
    has_fp8: bool = False


def _read_weights(source: str, found: Recognised, adapter: Config | None) -> _Weights:
    family, config = found.family, found.config
    files = [config.folder / name for name in weight_files(config.folder)]
    checkpoint = Checkpoint(files, source, (*family.prefixes, *WRAPPER_PREFIXES * found.text_only))
    has_fp8 = any(stored.dtype.startswith("F8") for stored in checkpoint.left.values())
    fp8.apply_scales(checkpoint, config)
    if adapter:
        files.append(path := min((adapter.folder / name for name in peft.WEIGHTS), key=lambda p: not p.exists()))
        peft.merge_adapter(checkpoint, path, adapter, family.embedding if config.get("tie_word_embeddings") else None)
        if (table := checkpoint.left.get(family.embedding)) and table.path == path:
            config = config.changed({"vocab_size": table.shape[0]})
    tensors = dict(family.tensors(config, checkpoint))
    checkpoint.settle(
        _ALWAYS_DROPPED | fp8.DROPPED | dict(family.dropped) | (WRAPPER_DROPPED if found.text_only else {})
    )
    return _Weights(config, tensors, tuple(files), has_fp8)


def _adapter_config(folder: Path) -> Config | None:
    path = folder / peft.CONFIG
    return Config(read_json(path), str(path), folder) if path.exists() else None


def _base_of(adapter: Config) -> str:
    if not (name := adapter.get("base_model_name_or_path")):
        adapter.refuse("it names no base model; give one with --adapter-base")
    return f"{name}@{adapter.get('revision')}" if adapter.get("revision") else str(name)
