"""Chooses which of a checkpoint's tokenizer files to read."""

from pathlib import Path

from ggufsmith.convertor.vocab.from_json import spec_from_merges, vocabulary_from_spec
from ggufsmith.convertor.vocab.settings import MALFORMED, Settings
from ggufsmith.convertor.vocab.vocabulary import Vocabulary
from ggufsmith.core.errors import InputError, blame
from ggufsmith.core.files import read_json


def read_vocabulary(folder: Path, settings: Settings, rows: int) -> Vocabulary:
    """tokenizer.json comes first, as in transformers, and its own rules stand whatever class is named."""
    if (path := folder / "tokenizer.json").exists():
        with blame(path, *MALFORMED):
            return vocabulary_from_spec(read_json(path), path, settings, rows)
    if (path := folder / "tokenizer.model").exists():
        from ggufsmith.convertor.vocab.from_sentencepiece import vocabulary_from_model

        return vocabulary_from_model(path, settings, rows)
    if (path := folder / "vocab.json").exists():
        with blame(path, *MALFORMED):
            return vocabulary_from_spec(spec_from_merges(path, settings), path, settings, rows)
    raise InputError(f"{folder}: the tokenizer is missing: no tokenizer.json, tokenizer.model or vocab.json")
