"""How llama.cpp cuts text into words before byte-level BPE, for each value of `tokenizer.ggml.pre`."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import regex

from ggufsmith.core.vocabulary import DEEPSEEK_LETTERS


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
_UPPER = r"[^\P{L}a-z]"
_LOWER = r"[^\P{L}A-Z]"


def _words(digits: int, letters: str = r"\p{L}") -> str:
    return rf"{_ENDING}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: int, ending: str) -> str:
    word = rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{word}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_TRIPLES = "[0-9]{3}"
# To llama.cpp, no range of characters holds a space beyond ASCII, and a tilde is not a symbol.
_CJK = r"(?:(?!\s)[\u0800-\u9fa5\uac00-\ud7ff])+"
_SIGN = r"(?!~)[\p{P}\p{S}]"
_DEEPSEEK_V2 = (
    r"[\r\n]",
    rf"\s?[{DEEPSEEK_LETTERS}]+",
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
    r"(?<!\s)\s++\Z",  # tried once for each run of spaces
    _CJK,
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    r"[\u3040-\u30ff\u4e00-\u9fa5]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|(?:(?!{_SIGN})[^\r\n\p{{L}}])?[\p{{L}}\p{{M}}]+| ?(?:{_SIGN})+[\r\n]*|{_SPACES}",
)
_BY_NAMES = {
    "default": Pretokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", _TRIPLES)),
    "falcon": Pretokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, _TRIPLES)),
    "gpt-2 roberta-bpe phi-2 mpt olmo jais gigachat mellum a.x-4.0 trillion granite-docling": Pretokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Pretokenizer((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 pixtral midm-2.0": Pretokenizer((_words(3),), True, True),
    "dbrx smaug-bpe glm4 chatglm-bpe": Pretokenizer((_words(3),)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo": Pretokenizer((_words(1),)),
    "qwen35": Pretokenizer((_words(1, r"\p{L}\p{M}"),)),
    "gpt-4o llama4 kanana2": Pretokenizer((_cased_words(3, f"(?:{_ENDING})?"),)),
    "tekken": Pretokenizer((_cased_words(1, ""),), True, True),
    "deepseek-coder": Pretokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    "deepseek-llm": Pretokenizer(_DEEPSEEK_V2),
    "deepseek-v3 hunyuan-dense joyai-llm": Pretokenizer(_DEEPSEEK_V3),
}
PRETOKENIZERS = {name: rules for names, rules in _BY_NAMES.items() for name in names.split()}
