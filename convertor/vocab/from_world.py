"""Reads RWKV's World vocabulary: lines of an id, a Python literal and its length in bytes."""

import ast
from collections.abc import Collection
from pathlib import Path

from gguf import TokenType

from ggufsmith.convertor.vocab.vocabulary import Encoder, Token, Vocabulary, storable
from ggufsmith.core.errors import blame
from ggufsmith.core.files import read_text

_END = "<s>"  # id 0 both starts and ends a text


def vocabulary_from_world(path: Path, rows: int) -> Vocabulary:
    ids: dict[bytes, int] = {}
    with blame(path, ValueError, SyntaxError, TypeError, RecursionError):
        for line in filter(None, read_text(path).split("\n")):
            index, _, rest = line.partition(" ")
            literal = ast.literal_eval(rest.rpartition(" ")[0])
            ids[literal.encode() if isinstance(literal, str) else b"" + literal] = int(index)
    tokens = {
        i: Token(data.decode("latin-1").encode("unicode_escape").decode(), TokenType.NORMAL) for data, i in ids.items()
    }

    def encoder(without: Collection[str]) -> Encoder:
        lengths = sorted({len(data) for data in ids}, reverse=True)

        def encode(text: str) -> list[int]:
            found = []
            for part in text.encode().split(_END.encode()):
                found.append(0)
                while part:
                    piece = next((part[:n] for n in lengths if part[:n] in ids), part[:1])
                    found.append(ids.get(piece, 0))
                    part = part[len(piece) :]
            return found[1:]

        return encode

    kept = storable({0: Token(_END, TokenType.CONTROL), **tokens}, rows, path)
    return Vocabulary("rwkv", kept, {}, None, None, [], encoder, roles={"bos": 0, "eos": 0})
