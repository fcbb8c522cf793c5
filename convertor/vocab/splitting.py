"""Recognises a byte-level tokenizer's word splitting as one that llama.cpp has a name for."""

from collections.abc import Iterable

from ggufsmith.convertor.vocab.settings import Json
from ggufsmith.core.vocabulary import DEEPSEEK_LETTERS

# The patterns as publishers' tokenizer.json files spell them.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}{1,3}"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(digits: str) -> str:
    return rf"{_ENDING}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, ending: str, upper: str = _UPPER, lower: str = _LOWER) -> str:
    word = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{word}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


LLAMA3 = _words(_DIGITS)
QWEN2 = _words(_DIGIT)
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_TRIPLES = "[0-9][0-9][0-9]"
_PUNCTUATION = r"[\p{P}$+<=>^~|`]+"
_NUMBERS = r"\p{N}+"
QWEN35 = rf"{_ENDING}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _deepseek_coder(cjk: str = _CJK) -> tuple[str, ...]:
    return r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", cjk, _DIGIT


def _deepseek_v2(first_stop: str = "\u3000", cjk: str = _CJK, digits: str = _DIGIT) -> tuple[str, ...]:
    signs = f"!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f{first_stop}-\u3002"
    return r"[\r\n]", rf"\s?[{DEEPSEEK_LETTERS}]+", rf"\s?[{signs}]+", r"\s+$", cjk, digits


def _deepseek_v3(symbols: str = r"\p{S}") -> tuple[str, ...]:
    signed_word = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    word = rf"[^\r\n\p{{L}}\p{{P}}{symbols}]?[\p{{L}}\p{{M}}]+"
    signs = rf" ?[\p{{P}}{symbols}]+[\r\n]*"
    return _DIGITS, "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", f"{signed_word}|{word}|{signs}|{_SPACES}"


NAMES = {
    (_GPT2,): "gpt-2",
    (_DIGIT, _GPT2): "smollm",
    (LLAMA3,): "dbrx",
    (QWEN2,): "qwen2",
    (QWEN35,): "qwen35",
    (_cased_words(_DIGITS, _ENDING + "?"),): "gpt-4o",
    (_cased_words(_DIGIT, ""),): "tekken",
    _deepseek_coder(): "deepseek-coder",
    _deepseek_v2(): "deepseek-llm",
    _deepseek_v3(): "deepseek-v3",
    (_PUNCTUATION, _GPT2, _NUMBERS, _TRIPLES): "falcon",
}
WHOLE_WORD_NAMES = ("llama-bpe", "tekken")  # these also skip the merges for words in the vocabulary

# Where llama.cpp's splitting is not quite the source's: what it lacks, and its own patterns.
_CASES = "word splitting by letter case and marks beyond ASCII"
_ASCII_CASES = (r"[^\P{L}a-z]", r"[^\P{L}A-Z]")
_CJK_WITHOUT_SPACES = rf"(?:(?!\s){_CJK.removesuffix('+')})+"
APPROXIMATIONS: dict[str, tuple[str, Iterable[str]]] = {
    "gpt-4o": (_CASES, [_cased_words(_DIGITS, _ENDING + "?", *_ASCII_CASES)]),
    "tekken": (_CASES, [_cased_words(_DIGIT, "", *_ASCII_CASES)]),
    "falcon": ("cutting numbers from the spaces and bytes beside them", [_PUNCTUATION, _GPT2, _TRIPLES]),
    "deepseek-coder": ("word splitting at spaces beyond ASCII", _deepseek_coder(_CJK_WITHOUT_SPACES)),
    "deepseek-llm": (
        "word splitting at spaces beyond ASCII, and between digits",
        _deepseek_v2("\u3001", _CJK_WITHOUT_SPACES, _NUMBERS),
    ),
    "deepseek-v3": ("word splitting that takes a tilde for a symbol", _deepseek_v3(r"[^\P{S}~]")),
}


def splitter(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def byte_level_splitter(patterns: Iterable[str]) -> Json:
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    return {"type": "Sequence", "pretokenizers": [*map(splitter, patterns), to_bytes]}


def steps_of(stage: Json | None) -> list[Json]:
    """A normalizer, pre-tokenizer or post-processor as a flat list."""
    if not stage:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    inner = stage.get("normalizers") or stage.get("pretokenizers") or stage.get("processors") or []
    return [step for part in inner for step in steps_of(part)]


def pre_name(steps: list[Json], whole_words: bool) -> str:
    patterns = tuple(pattern for step in steps if (pattern := _pattern(step)))
    if patterns not in NAMES or (steps[-1]["type"] != "ByteLevel" and NAMES[patterns] != "falcon"):
        raise ValueError(f"its pre-tokenizer matches none of llama.cpp's that are known here: {patterns}")
    return "llama-bpe" if whole_words and NAMES[patterns] == "dbrx" else NAMES[patterns]


def _pattern(step: Json) -> str | None:
    """The pattern whose matches this step isolates. A step of any other sort stands for itself."""
    match step:
        case {"type": "ByteLevel"}:
            return _GPT2 if step.get("use_regex", True) else None
        case {"type": "Digits"}:
            return _DIGIT if step["individual_digits"] else _NUMBERS
        case {"type": "Punctuation", "behavior": "Contiguous"}:
            return _PUNCTUATION
        case {"type": "Split", "pattern": {"Regex": str(pattern)}} if (
            step["behavior"] == "Isolated"
            or (step["behavior"] == "Removed" and step["invert"] and pattern.endswith(r"|\s+"))  # leaves no gaps
        ):
            return pattern.replace("\r", r"\r").replace("\n", r"\n")
    return str(step)
