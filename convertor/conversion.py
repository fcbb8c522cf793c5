"""A checkpoint as a lazy `Model`, whose tensors keep their source types."""

from dataclasses import dataclass
from pathlib import Path

from ggufsmith.convertor.card import general_keys
from ggufsmith.convertor.checkpoint import Checkpoint
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.families import family_of
from ggufsmith.convertor.family import Family, Keys
from ggufsmith.convertor.location import SMALL_FILES, Location, locate
from ggufsmith.convertor.vocab.export import tokenizer_keys
from ggufsmith.convertor.vocab.reading import read_vocabulary
from ggufsmith.convertor.vocab.settings import Settings
from ggufsmith.convertor.vocab.vocabulary import Vocabulary
from ggufsmith.core.files import read_json, read_optional_json
from ggufsmith.core.model import Model


@dataclass(frozen=True)
class Conversion:
    model: Model
    location: Location
    vocabulary: Vocabulary


def convert_checkpoint(source: str, weights: bool = True) -> Conversion:
    """`source` is a folder or a hub id. Without `weights`, none are read or downloaded."""
    location = locate(source, _read_config, weights)
    folder = location.folder
    family, config = _read_config(folder)
    metadata: Keys = {"general.architecture": family.architecture, "general.type": "model"}
    keys = {f"{family.architecture}.{key}": value for key, value in family.keys(config).items()}
    generation = read_optional_json(folder / "generation_config.json")

    tensors, files = {}, [path for pattern in SMALL_FILES for path in folder.glob(pattern)]
    if weights:
        checkpoint = Checkpoint(folder, source, family.prefix)
        tensors = dict(family.tensors(config, checkpoint))
        checkpoint.settle(family.dropped)
        files += checkpoint.files
        metadata |= general_keys(location, tensors, generation)

    settings, rows = Settings.read(folder), config.size("vocab_size")
    vocabulary = read_vocabulary(folder, settings, rows)
    metadata |= keys | tokenizer_keys(vocabulary, settings, config, generation, rows)
    return Conversion(Model(metadata, tensors, source, tuple(files)), location, vocabulary)


def _read_config(folder: Path) -> tuple[Family, Config]:
    path = folder / "config.json"
    values = read_json(path)
    family = family_of(Config(values, str(path)))
    return family, Config({**family.defaults, **values}, str(path))
