"""Text to the token ids that llama.cpp gives, from a model's metadata alone."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Protocol

import numpy as np
from gguf import TokenType
from numpy.typing import NDArray

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Model
from ggufsmith.core.vocabulary import BYTE_CHARACTERS, END_SPELLINGS, INFILL_SPELLINGS, KEY, SPACE
from ggufsmith.runtime.merging import merge
from ggufsmith.runtime.pretokenizers import PRETOKENIZERS


class _Scheme(Protocol):
    add_bos: bool
    default_bos: int
    default_eos: int

    def split(self, text: str) -> Iterable[str]:
        """Text without special tokens, as words that no token crosses."""

    def encode(self, word: str) -> list[int]: ...


class _BytePairs:
    default_bos = default_eos = 11

    def __init__(self, model: Model, ids: dict[str, int]) -> None:
        name = model.get(KEY + "pre", str, "") or "default"
        if name not in PRETOKENIZERS:
            raise InputError(f"{model.source}: the pre-tokenizer {name!r} is not supported")
        self._rules = PRETOKENIZERS[name]
        self._ids = ids
        merges = model.get(KEY + "merges", list)
        self._ranks = dict(zip(reversed(merges), range(len(merges), 0, -1), strict=True))
        self.add_bos = self._rules.add_bos

    def split(self, text: str) -> Iterable[str]:
        return self._rules.split(text)

    def encode(self, word: str) -> list[int]:
        word = word.encode().decode("latin-1").translate(BYTE_CHARACTERS)
        if self._rules.whole_words and word in self._ids:
            return [self._ids[word]]
        symbols = merge(word, lambda left, right: self._ranks.get(f"{left} {right}"))
        parts = [part for symbol in symbols for part in ([symbol] if symbol in self._ids else symbol)]
        return [self._ids[part] for part in parts if part in self._ids]


class _SentencePieces:
    add_bos, default_bos, default_eos = True, 1, 2

    def __init__(self, model: Model, ids: dict[str, int]) -> None:
        self._source, self._ids = model.source, ids
        self._prefix = " " if model.get(KEY + "add_space_prefix", bool, True) else ""
        self._ranks = dict(zip(ids, (-_per_token(model, "scores", len(ids), 0)).tolist(), strict=True))
        # A word starts at each space, unless some piece holds that space after the character before it.
        joined = "".join(set(re.findall(f"(?=([^\0]){SPACE})", "\0".join(ids)))) + SPACE
        self._boundary = re.compile(f"(?<![{re.escape(joined)}])(?={SPACE})")

    def split(self, text: str) -> Iterable[str]:
        return self._boundary.split((self._prefix + text).replace(" ", SPACE))

    def encode(self, word: str) -> list[int]:
        ids = []
        for symbol in merge(word, lambda left, right: self._ranks.get(left + right)):
            for piece in [symbol] if symbol in self._ids else [f"<0x{byte:02X}>" for byte in symbol.encode()]:
                if piece not in self._ids:
                    raise InputError(f"{self._source}: the vocabulary has no way to spell {symbol!r}")
                ids.append(self._ids[piece])
        return ids


_SCHEMES: dict[str, Callable[[Model, dict[str, int]], _Scheme]] = {"gpt2": _BytePairs, "llama": _SentencePieces}


def _per_token(model: Model, name: str, count: int, default: int) -> NDArray[np.float64]:
    values = model.get(KEY + name, np.ndarray, np.full(count, default))
    if len(values) < count:
        raise InputError(f"{model.source}: {KEY}{name} is shorter than the vocabulary")
    return values[:count].astype(np.float64)


class Tokenizer:
    def __init__(self, model: Model) -> None:
        tokens = model.get(KEY + "tokens", list)
        ids = {token or f"[EMPTY_{index}]": index for index, token in enumerate(tokens)}
        if len(ids) < len(tokens):
            raise InputError(f"{model.source}: a token occurs twice in the vocabulary")
        if (kind := model.get(KEY + "model", str)) not in _SCHEMES:
            raise InputError(f"{model.source}: the tokenizer model {kind!r} is not supported")
        self._scheme = _SCHEMES[kind](model, ids)
        self._encode_word = lru_cache(1 << 18)(self._scheme.encode)

        def added(name: str, by_default: bool, default_id: int) -> list[int]:
            wanted = model.get(f"{KEY}add_{name}_token", bool, by_default)
            return [model.get(f"{KEY}{name}_token_id", int, default_id)] if wanted else []

        self.prefix = added("bos", self._scheme.add_bos, self._scheme.default_bos)
        self.suffix = added("eos", False, self._scheme.default_eos)

        types, names = _per_token(model, "token_type", len(ids), TokenType.NORMAL), list(ids)
        guessed = [
            s for role, ss in INFILL_SPELLINGS.items() if f"{KEY}{role}_token_id" not in model.metadata for s in ss
        ]
        types[[ids[spelling] for spelling in (*END_SPELLINGS, *guessed) if spelling in ids]] = TokenType.CONTROL
        special = np.flatnonzero(np.isin(types, [TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED]))
        self._specials = sorted(  # longest first: (text, id, whether it is matched in plain text too)
            ((names[i], i, types[i] == TokenType.USER_DEFINED) for i in special.tolist()),
            key=lambda entry: -len(entry[0].encode(errors="surrogateescape")),
        )

    def encode(self, text: str, add_special: bool = True, parse_special: bool = True) -> list[int]:
        ids = list(self.stream(text, parse_special))
        return self.prefix + ids + self.suffix if add_special else ids

    def stream(self, text: str, parse_special: bool) -> Iterator[int]:
        """The text's own ids, worked out as they are asked for."""
        fragments: list[str | int] = [text]
        for spelling, token, always in self._specials:
            if (always or parse_special) and spelling in text:
                fragments = list(_cut(fragments, spelling, token))
        for fragment in fragments:
            if isinstance(fragment, int):
                yield fragment
            elif fragment:
                for word in self._scheme.split(fragment):
                    yield from self._encode_word(word)


def _cut(fragments: list[str | int], spelling: str, token: int) -> Iterator[str | int]:
    for fragment in fragments:
        if isinstance(fragment, int):
            yield fragment
            continue
        first, *rest = fragment.split(spelling)
        yield first
        for text in rest:
            yield from (token, text)
