"""How llama.cpp cuts text into words before byte-level BPE, for each value of `tokenizer.ggml.pre`."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import regex


@dataclass(frozen=True)
class Pretokenizer:
    patterns: tuple[str, ...]  # applied in turn; both the matches and what lies between them are words
    whole_words: bool = False  # a word that is in the vocabulary skips the merges
    add_bos: bool = False

    def split(self, text: str) -> Iterable[str]:
        words: Iterable[str] = [text]
        for pattern in self.patterns:
            words = filter(None, chain.from_iterable(map(regex.compile(f"({pattern})").splititer, words)))
        return words


_ENDING = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# llama.cpp tells letter cases apart only in ASCII.
_UPPER, _LOWER = r"[^\P{L}a-z]", r"[^\P{L}A-Z]"


def _words(digits: int) -> str:
    return rf"{_ENDING}|{_LEAD}\p{{L}}+|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: int, ending: str) -> str:
    word = rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{word}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_TRIPLES = "[0-9]{3}"
_BY_NAMES = {
    "default": Pretokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", _TRIPLES)),
    "falcon": Pretokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, _TRIPLES)),
    "gpt-2 roberta-bpe phi-2 mpt olmo jais gigachat mellum a.x-4.0 trillion granite-docling": Pretokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Pretokenizer((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 pixtral midm-2.0": Pretokenizer((_words(3),), True, True),
    "dbrx smaug-bpe glm4 chatglm-bpe": Pretokenizer((_words(3),)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo": Pretokenizer((_words(1),)),
    "gpt-4o llama4 kanana2": Pretokenizer((_cased_words(3, f"(?:{_ENDING})?"),)),
    "tekken": Pretokenizer((_cased_words(1, ""),), True, True),
    "deepseek-coder": Pretokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", r"\p{N}")
    ),
}
PRETOKENIZERS = {name: rules for names, rules in _BY_NAMES.items() for name in names.split()}
