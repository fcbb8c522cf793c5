"""Cuts a text into the chunks that calibration and evaluation run on, as llama.cpp does."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np

from ggufsmith.core.errors import InputError
from ggufsmith.core.files import read_text
from ggufsmith.core.model import Ints, Model
from ggufsmith.core.threads import Item
from ggufsmith.runtime.chat.records import read_records
from ggufsmith.runtime.chat.templates import ChatTemplate
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer

Texts = Iterator[tuple[str, bool]]  # each with whether special tokens are parsed in it

SHORTEST = 4  # a shorter chunk has no position to score
_CHARACTERS_PER_TOKEN = 12  # more than any text has, JSON's own marks included
_PASSAGE = 16384  # characters


def texts_in(path: Path, model: Model, tokenizer: Tokenizer, parse_special: bool, budget: int | None = None) -> Texts:
    """A plain file is one text. A record's messages go through the chat template.

    Of a file far longer than a `budget` of tokens, only passages or records from all over it are given.
    """
    content = read_text(path)
    share = min(1.0, _CHARACTERS_PER_TOKEN * budget / max(1, len(content))) if budget else 1.0
    if (records := read_records(path, content)) is None:
        starts = evenly(range(0, len(content), _PASSAGE), math.ceil(share * len(content) / _PASSAGE))
        text = content if share == 1 else "\n".join(content[start : start + _PASSAGE] for start in starts)
        yield text.removesuffix("\n"), parse_special
        return
    template = ChatTemplate.of(model, tokenizer)
    opening = "".join(tokenizer.tokens[i] for i in tokenizer.prefix)
    for record in evenly(records, math.ceil(share * len(records))):
        if record.messages:
            named = replace(template, source=f"{record.where}: {template.source}")
            text = named.render(record.messages, prompt=False, variables={"tools": record.tools})
            yield opening + text.removeprefix(opening), True
        else:
            yield record.text + "\n", parse_special


def evenly(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` of them, each from the middle of its share."""
    count = min(count, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def cut_chunks(tokenizer: Tokenizer, texts: Texts, path: Path, length: int, count: int | None, framed: bool) -> Ints:
    """(chunks, length) token ids: at most `count` chunks, and only as much is tokenized as they need.

    Each starts as a text would, and if `framed` also ends as one would.
    """
    if length < SHORTEST:
        raise InputError(f"the context length must be at least {SHORTEST}, not {length}")
    if count is not None and count < 1:
        raise InputError(f"the number of chunks must be at least 1, not {count}")
    stream = chain.from_iterable(tokenizer.stream(*text) for text in texts)
    own = list(islice(stream, count and min(count * length, sys.maxsize)))
    ids = np.array(own if own[: len(tokenizer.prefix)] == tokenizer.prefix else tokenizer.prefix + own, np.int32)
    if len(ids) < length:
        raise InputError(f"{path}: the text is too short: {len(ids)} tokens, and one chunk takes {length}")
    chunks = ids[: len(ids) // length * length].reshape(-1, length)[:count]
    chunks[:, : len(tokenizer.prefix)] = tokenizer.prefix
    if framed:
        chunks[:, length - len(tokenizer.suffix) :] = tokenizer.suffix
    return chunks
