"""Cuts a text into the chunks that calibration and evaluation run on, as llama.cpp does."""

from itertools import islice
from pathlib import Path

import numpy as np

from ggufsmith.core.errors import InputError
from ggufsmith.core.files import read_text
from ggufsmith.core.model import Ints
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer

SHORTEST = 4  # a shorter chunk has no position to score


def read_chunks(tokenizer: Tokenizer, path: Path, length: int, count: int | None, framed: bool) -> Ints:
    """(chunks, length) token ids: at most `count` chunks, and only as much is tokenized as they need.

    Each starts as a text would, and if `framed` also ends as one would.
    """
    if length < SHORTEST:
        raise InputError(f"the context length must be at least {SHORTEST}, not {length}")
    if count is not None and count < 1:
        raise InputError(f"the number of chunks must be at least 1, not {count}")
    stream = tokenizer.stream(read_text(path).removesuffix("\n"), parse_special=False)
    ids = np.array([*tokenizer.prefix, *islice(stream, count and count * length)], np.int32)
    if len(ids) < length:
        raise InputError(f"{path}: the text is too short: {len(ids)} tokens, and one chunk takes {length}")
    chunks = ids[: len(ids) // length * length].reshape(-1, length)[:count]
    chunks[:, : len(tokenizer.prefix)] = tokenizer.prefix
    if framed:
        chunks[:, length - len(tokenizer.suffix) :] = tokenizer.suffix
    return chunks
