"""Cuts a text into the chunks that calibration and evaluation run on, as llama.cpp does."""

import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np

from ggufsmith.core.errors import InputError, blame
from ggufsmith.core.files import read_text
from ggufsmith.core.model import Ints, Model
from ggufsmith.runtime.templates import ChatTemplate
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer

Texts = Iterator[tuple[str, bool]]  # each with whether special tokens are parsed in it

SHORTEST = 4  # a shorter chunk has no position to score


def texts_in(path: Path, model: Model, tokenizer: Tokenizer, parse_special: bool) -> Texts:
    """A plain file is one text. In JSONL each line holds `messages`, which go through the chat template, or `text`."""
    content = read_text(path)
    if path.suffix.lower() != ".jsonl":
        yield content.removesuffix("\n"), parse_special
        return
    template, opening = ChatTemplate.of(model, tokenizer), "".join(tokenizer.tokens[i] for i in tokenizer.prefix)
    for number, line in enumerate(content.split("\n"), 1):
        if line.strip():
            with blame(where := f"{path}, line {number}", ValueError, RecursionError):
                record = json.loads(line)
                json.dumps(record, ensure_ascii=False).encode()  # JSON can spell half a character
            match record:
                case {"messages": [_, *_] as messages} | ([_, *_] as messages):
                    named = replace(template, source=f"{where}: {template.source}")
                    yield opening + named.render(messages, prompt=False).removeprefix(opening), True
                case {"text": str(text)}:
                    yield text + "\n", parse_special
                case _:
                    raise InputError(f'{where}: expected an object with "messages" or "text"')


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
