"""Recognises a byte-level tokenizer's word splitting as one that llama.cpp has a name for."""

from ggufsmith.convertor.vocab.settings import Json

# The patterns as publishers' tokenizer.json files spell them.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ENDING, _LEAD, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(digits: str) -> str:
    return rf"{_ENDING}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, ending: str) -> str:
    word = f"{_LEAD}{UPPER}*{LOWER}+{ending}|{_LEAD}{UPPER}+{LOWER}*{ending}"
    return rf"{word}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_NAMES = {
    (_GPT2,): "gpt-2",
    (_DIGIT, _GPT2): "smollm",
    (_words(_DIGITS),): "dbrx",
    (_words(_DIGIT),): "qwen2",
    (_cased_words(_DIGITS, _ENDING + "?"),): "gpt-4o",
    (_cased_words(_DIGIT, ""),): "tekken",
    (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT): "deepseek-coder",
}
WHOLE_WORD_NAMES = ("llama-bpe", "tekken")  # these also skip the merges for words in the vocabulary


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
    if steps[-1]["type"] != "ByteLevel" or patterns not in _NAMES:
        raise ValueError(f"its pre-tokenizer matches none of llama.cpp's that are known here: {patterns}")
    return "llama-bpe" if whole_words and _NAMES[patterns] == "dbrx" else _NAMES[patterns]


def _pattern(step: Json) -> str | None:
    """The pattern whose matches this step isolates. A step of any other sort stands for itself."""
    match step:
        case {"type": "ByteLevel"}:
            return _GPT2 if step.get("use_regex", True) else None
        case {"type": "Digits", "individual_digits": True}:
            return _DIGIT
        case {"type": "Split", "pattern": {"Regex": str(pattern)}} if (
            step["behavior"] == "Isolated"
            or (step["behavior"] == "Removed" and step["invert"] and pattern.endswith(r"|\s+"))  # leaves no gaps
        ):
            return pattern.replace("\r", r"\r").replace("\n", r"\n")
    return str(step)
