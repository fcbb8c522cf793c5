"""A source tokenizer, in the terms that GGUF has for one."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from gguf import TokenType

from ggufsmith.convertor.family import Difference
from ggufsmith.core.model import Value
from ggufsmith.core.vocabulary import SPACE

log = logging.getLogger(__name__)

Encoder = Callable[[str], list[int]]
PairEncoder = Callable[[str, str | None], tuple[list[int], list[int]]]  # gives ids and their token types
LEFT_OUT = "tokens that the file cannot hold"


class Token(NamedTuple):
    text: str
    type: TokenType
    score: float = 0.0


@dataclass(frozen=True)
class Vocabulary:
    model: str  # GGUF's name for its kind
    tokens: dict[int, Token]
    keys: dict[str, Value]  # those that only this kind has, without the `tokenizer.ggml.` prefix
    bos: int | None  # what is put before every text
    eos: int | None  # and after it
    # What the source does that no GGUF key can express, and the source tokenizer itself, run by
    # its own library with any of those limits switched off.
    limits: list[str]
    encoder: Callable[[Collection[str]], Encoder]
    roles: dict[str, int] = field(default_factory=dict)  # that the vocabulary itself fixes, such as "unk"
    pair_encoder: Callable[[], PairEncoder] | None = None
    differences: list[Difference] = field(default_factory=list)  # where its files disagreed
    template: str | None = None  # for chats, if its own library has one built in

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token.text: index for index, token in self.tokens.items()}


def printable(token: Token, piece: Token | None, space_prefix: bool) -> Token:
    """A SentencePiece token, such that llama.cpp prints its spaces. `piece` is its entry in the vocabulary proper.

    llama.cpp takes a user-defined token letter for letter, and gives what follows one a new space prefix.
    """
    if token.type != TokenType.USER_DEFINED or SPACE not in token.text:
        return token
    if space_prefix and piece and piece.text == token.text:
        return piece._replace(type=TokenType.NORMAL)
    return token._replace(text=token.text.replace(SPACE, " "))


def storable(tokens: dict[int, Token], rows: int, source: object) -> dict[int, Token]:
    """Leave out tokens with no embedding row, and those that llama.cpp would cut short or abort on."""
    kept = {}
    seen = set()
    for index, token in sorted(tokens.items()):
        if 0 <= index < rows and token.text and "\0" not in token.text and token.text not in seen:
            kept[index] = token
            seen.add(token.text)
    if lost := sorted(tokens.keys() - kept.keys()):
        named = ", ".join(f"{index} {tokens[index].text!r}" for index in lost[:20])
        log.warning(
            "%s: left out %d tokens that are past the %d embedding rows, empty, repeated or hold NUL: %s%s",
            source, len(lost), rows, named, (", ..." if len(lost) > 20 else ""),
        )  # fmt: skip
    return kept
