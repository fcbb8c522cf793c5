"""A source tokenizer, in the terms that GGUF has for one."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from gguf import TokenType

log = logging.getLogger(__name__)

Encoder = Callable[[str], list[int]]
LEFT_OUT = "tokens that the file cannot hold"


class Token(NamedTuple):
    text: str
    type: TokenType
    score: float = 0.0


@dataclass(frozen=True)
class Vocabulary:
    model: str  # "gpt2" or "llama"
    pre: str
    tokens: dict[int, Token]
    merges: list[str]
    space_prefix: bool
    bos: int | None  # what is put before every text
    eos: int | None  # and after it
    # What the source does that no GGUF key can express, and the source tokenizer itself, run by
    # its own library with any of those limits switched off.
    limits: list[str]
    encoder: Callable[[Collection[str]], Encoder]


def storable(tokens: dict[int, Token], rows: int, source: object) -> dict[int, Token]:
    """Leave out tokens with no embedding row, and those that llama.cpp would cut short or abort on."""
    kept, seen = {}, set()
    for index, token in sorted(tokens.items()):
        if 0 <= index < rows and token.text and "\0" not in token.text and token.text not in seen:
            kept[index] = token
            seen.add(token.text)
    if lost := sorted(tokens.keys() - kept.keys()):
        named = ", ".join(f"{index} {tokens[index].text!r}" for index in lost[:20])
        log.warning(
            "%s: left out %d tokens that are past the %d embedding rows, empty, repeated or hold NUL: %s%s",
            source, len(lost), rows, named, ", ..." * (len(lost) > 20),
        )  # fmt: skip
    return kept
