"""Finds special tokens, and hands the text between them to the file's kind of tokenizer."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import chain

import numpy as np
from gguf import TokenType

from ggufsmith.core.errors import InputError, blame
from ggufsmith.core.model import Model
from ggufsmith.core.vocabulary import END_SPELLINGS, INFILL_SPELLINGS, KEY, SHOWN_SPELLINGS, TEMPLATE_KEY, exempt_ends
from ggufsmith.runtime.tokenizers.byte_pairs import BytePairs
from ggufsmith.runtime.tokenizers.scheme import Scheme
from ggufsmith.runtime.tokenizers.sentence_pieces import PiecePairs, SentencePieces
from ggufsmith.runtime.tokenizers.specials import Specials
from ggufsmith.runtime.tokenizers.unigram import Unigram
from ggufsmith.runtime.tokenizers.word_pieces import WordPieces
from ggufsmith.runtime.tokenizers.world import World

SCHEMES: dict[str, Callable[[Model, dict[str, int]], Scheme]] = {
    "gpt2": BytePairs,
    "llama": SentencePieces,
    "gemma4": PiecePairs,
    "bert": WordPieces,
    "t5": Unigram,
    "rwkv": World,
}
_PHI3_KEEP_SPACES = {"<unk>", "<s>", "<|endoftext|>"}


class Tokenizer:
    def __init__(self, model: Model) -> None:
        tokens = [token.partition("\0")[0] or f"[EMPTY_{i}]" for i, token in enumerate(model.get(KEY + "tokens", list))]
        ids = {token: index for index, token in enumerate(tokens)}
        if not ids or len(ids) < len(tokens):
            raise InputError(f"{model.source}: the vocabulary is empty, or a token occurs twice in it")
        if (kind := model.get(KEY + "model", str)) not in SCHEMES:
            raise InputError(f"{model.source}: the tokenizer model {kind!r} is not supported")
        self.tokens = tokens
        self.kind = kind
        self._scheme = SCHEMES[kind](model, ids)
        self._encode_word = lru_cache(1 << 18)(self._scheme.encode)
        self.role = self._scheme.role
        self.adds_space = self._scheme.adds_space
        self.prefix, self.suffix = self._scheme.frame()
        ends = (*map(self.role, ("eos", "eot", "eom")), *map(self.infill_token, ("fim_pad", "fim_rep", "fim_sep")))
        exempt = {ids[spelling]: type for spelling, type in exempt_ends(ids).items()}
        self.stops = {*chain(*ends), *(ids[s] for s in END_SPELLINGS if s in ids)} - exempt.keys()

        self.types = types = self._scheme.types()
        guessed = [spelling for role, group in INFILL_SPELLINGS.items() if not self.role(role) for spelling in group]
        types[[ids[spelling] for spelling in (*END_SPELLINGS, *guessed) if spelling in ids]] = TokenType.CONTROL
        types[[ids[spelling] for spelling in SHOWN_SPELLINGS if spelling in ids]] = TokenType.USER_DEFINED
        types[list(exempt)] = list(exempt.values())
        is_phi3 = bool(re.search("(?i)phi-?3", model.get("general.name", str, "")))
        if is_phi3 and not ids.keys() >= {"</s>", *_PHI3_KEEP_SPACES}:
            raise InputError(f"{model.source}: general.name says Phi-3, and llama.cpp then needs Phi-3's tokens")
        swallow_spaces = ids.keys() - _PHI3_KEEP_SPACES if is_phi3 else ()
        self._always_matched, self._specials = (
            Specials({tokens[i]: i for i in np.flatnonzero(np.isin(types, kinds)).tolist()}, swallow_spaces)
            for kinds in ([TokenType.USER_DEFINED], [TokenType.USER_DEFINED, TokenType.CONTROL, TokenType.UNKNOWN])
        )

    def encode(self, text: str, add_special: bool = True, parse_special: bool = True) -> list[int]:
        with blame("the text", UnicodeError):
            ids = list(self.stream(text, parse_special))
        return self.prefix + ids + self.suffix if add_special else ids

    def encode_pair(self, query: str, document: str) -> list[int]:
        """A reranker's input, as llama.cpp frames it."""
        if prompt := self._scheme.model.get(TEMPLATE_KEY + ".rerank", str, ""):
            return self.encode(prompt.replace("{query}", query).replace("{document}", document), False)
        scheme = self._scheme
        end = self.role("eos") or self.role("seperator")
        end *= scheme.model.get(KEY + "add_eos_token", bool, scheme.adds_eos)
        between = self.role("seperator") * scheme.model.get(KEY + "add_sep_token", bool, scheme.adds_sep)
        first, second = (self.encode(text, False, False) for text in (query, document))
        return [*self.prefix, *first, *end, *between, *second, *end]

    def check_ids(self, ids: Iterable[int]) -> None:
        if not all(0 <= token < len(self.tokens) for token in ids):
            raise InputError(f"{self._scheme.model.source}: its token ids run from 0 to {len(self.tokens) - 1}")

    def infill_token(self, role: str) -> list[int]:
        ids = self._scheme.ids
        return self.role(role) or [ids[spelling] for spelling in INFILL_SPELLINGS[role] if spelling in ids][:1]

    def piece(self, token: int, special: bool = False) -> bytes:
        """Control tokens are empty unless `special`."""
        text = self.tokens[token]
        type = self.types[token]
        if type == TokenType.NORMAL or (type == TokenType.BYTE and not re.fullmatch("<0x[0-9A-Fa-f]{2}>", text)):
            return self._scheme.spelling(text)
        if type == TokenType.BYTE:
            return bytes.fromhex(text[3:5])
        shown = type == TokenType.USER_DEFINED or (special and type != TokenType.UNUSED)
        return text.encode(errors="surrogateescape") * int(shown)

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        text = b"".join(self.piece(token, special) for token in ids).decode(errors="replace")
        return text.removeprefix(" " if self.adds_space else "")

    def stream(self, text: str, parse_special: bool) -> Iterator[int]:
        """The text's own ids, worked out as they are asked for."""
        return chain.from_iterable(
            [f] if isinstance(f, int) else chain.from_iterable(map(self._encode_word, self._scheme.split(f)))
            for f in (self._specials if parse_special else self._always_matched).cut(text)
            if f != ""
        )
