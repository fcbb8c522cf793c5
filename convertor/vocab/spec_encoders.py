"""WordPiece and Unigram in the tokenizers library's format."""

import base64

import numpy as np
from gguf import TokenType

from ggufsmith.convertor.vocab.settings import Json, Settings
from ggufsmith.convertor.vocab.spec import CHARACTER_MAP, Limits, Reading
from ggufsmith.convertor.vocab.splitting import steps_of
from ggufsmith.convertor.vocab.vocabulary import Token
from ggufsmith.core.model import Value
from ggufsmith.core.vocabulary import SPACE


def _replace(pattern: str, content: str) -> Json:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def read_wordpiece(spec: Json, settings: Settings) -> Reading:
    model = spec["model"]
    stages = [*steps_of(spec.get("normalizer")), *steps_of(spec.get("pre_tokenizer"))]
    if [stage["type"] for stage in stages] != ["BertNormalizer", "BertPreTokenizer"]:
        raise ValueError("llama.cpp runs WordPiece only with BERT's normalizer and pre-tokenizer")
    bert = stages[0]
    mark = model.get("continuing_subword_prefix", "##")
    lowercase = bool(settings.values.get("do_lower_case", bert["lowercase"]))
    strip_accents = lowercase if bert.get("strip_accents") is None else bool(bert["strip_accents"])
    bert["lowercase"] = lowercase = lowercase or settings.lowercase
    bert["strip_accents"] = strip_accents

    def as_llama_cpp(edited: Json) -> None:
        before = [_replace(r"[\x0b\x0c\u0085]", " ")]
        after = [_replace(r"[\p{M}\u1160-\u11ff]", "")] if strip_accents else []
        middle = bert | {"clean_text": True, "handle_chinese_chars": True}
        edited["normalizer"] = {"type": "Sequence", "normalizers": [*before, middle, *after]}

    limits: Limits = {
        "BERT's handling of Hangul, spacing marks and some control characters": as_llama_cpp,
        "very long words becoming unknown": lambda s: s["model"].update(max_input_chars_per_word=1 << 20),
    }
    tokens = {
        index: Token(
            text.removeprefix(mark) if text.startswith(mark) and text != mark else SPACE + text, TokenType.NORMAL
        )
        for text, index in model["vocab"].items()
    }
    keys: dict[str, Value] = {"normalizer.lowercase": lowercase, "normalizer.strip_accents": strip_accents}
    return Reading("bert", tokens, keys, limits, model["vocab"][model["unk_token"]])


def read_unigram(spec: Json, settings: Settings) -> Reading:
    model = spec["model"]
    splits = steps_of(spec.get("pre_tokenizer"))
    if model.get("byte_fallback") or [s["type"] for s in splits] not in (
        ["Metaspace"],
        ["WhitespaceSplit", "Metaspace"],
    ):
        raise ValueError("llama.cpp runs Unigram only with Metaspace and without byte fallback")
    table = next(
        (s["precompiled_charsmap"] for s in steps_of(spec.get("normalizer")) if s["type"] == "Precompiled"), ""
    )

    def as_sentencepiece(edited: Json) -> None:
        spaces = {"type": "Split", "pattern": {"String": " "}, "behavior": "Removed", "invert": False}
        prefix = {"type": "Prepend", "prepend": " "}
        edited[CHARACTER_MAP] = table or ""
        edited["pre_tokenizer"] = spaces
        edited["normalizer"] = {
            "type": "Sequence",
            "normalizers": [prefix, _replace(r" +\z", ""), _replace(" +", " " + SPACE)],
        }

    keys: dict[str, Value] = {"add_space_prefix": True, "remove_extra_whitespaces": True}
    if table:
        keys["precompiled_charsmap"] = np.frombuffer(base64.b64decode(table), np.uint8)
    tokens = {index: Token(text, TokenType.NORMAL, score) for index, (text, score) in enumerate(model["vocab"])}
    limits: Limits = {"normalising spaces and combined characters other than as SentencePiece does": as_sentencepiece}
    return Reading("t5", tokens, keys, limits, model["unk_id"])
