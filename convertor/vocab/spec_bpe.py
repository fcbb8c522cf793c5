"""BPE in the tokenizers library's format: byte-level, or SentencePiece restated."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gguf import TokenType

from ggufsmith.convertor.vocab.settings import Json, Settings
from ggufsmith.convertor.vocab.spec import UNSPELLED, Limits, Reading, normalisation
from ggufsmith.convertor.vocab.splitting import (
    APPROXIMATIONS,
    WHOLE_WORD_NAMES,
    byte_level_splitter,
    pre_name,
    splitter,
    steps_of,
)
from ggufsmith.convertor.vocab.vocabulary import Token
from ggufsmith.core.vocabulary import BYTE_CHARACTERS, LINE_RUNS, SPACE

_PREPEND = {"type": "Prepend", "prepend": SPACE}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_GEMMA4_MARKS = {"<bos>", "<|turn>", "<turn|>"}
_GEMMA4_SHOWN = (
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
)


def read_bpe(spec: Json, settings: Settings) -> Reading:
    model = spec["model"]
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise ValueError("llama.cpp has no BPE with marks for the start or end of a word")
    model["merges"] = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    byte_level = any(step["type"] == "ByteLevel" for step in steps_of(spec.get("pre_tokenizer")))
    reading = _byte_level(spec, settings) if byte_level else _sentencepiece(spec)
    if reading.keys.get("add_space_prefix") is False and model["vocab"].keys() >= _GEMMA4_MARKS:
        reading = _gemma4(reading, model["vocab"])
    if (wanted := reading.keys.get("pre") in WHOLE_WORD_NAMES) != bool(model.get("ignore_merges")):
        reading.limits["whether words in the vocabulary skip the merges"] = lambda s: s["model"].update(
            ignore_merges=wanted
        )
    return reading


def _byte_level(spec: Json, settings: Settings) -> Reading:
    model = spec["model"]
    splits = steps_of(spec["pre_tokenizer"])
    limits = Limits()
    pre = pre_name(splits, bool(model.get("ignore_merges")))
    if normalizers := steps_of(spec.get("normalizer")):
        limits[normalisation(normalizers)] = lambda s: s.update(normalizer=None)
    if any(step.get("add_prefix_space") for step in splits):
        limits["a space put before the text"] = lambda s: [
            step.update(add_prefix_space=False) for step in steps_of(s["pre_tokenizer"]) if step["type"] == "ByteLevel"
        ]
    if missing := sorted(set(BYTE_CHARACTERS.values()) - model["vocab"].keys()):
        limits["merges across a byte that the vocabulary lacks"] = lambda s: s["model"]["vocab"].update(
            {character: UNSPELLED + index for index, character in enumerate(missing)}
        )
    if pre in APPROXIMATIONS:
        limit, patterns = APPROXIMATIONS[pre]
        limits[limit] = lambda s: s.update(pre_tokenizer=byte_level_splitter(patterns))
    tokens = {index: Token(text, TokenType.NORMAL) for text, index in model["vocab"].items()}
    return Reading(
        "gpt2", tokens, {"pre": settings.dialect.pre or pre if pre in ("dbrx", "llama-bpe") else pre}, limits
    )


def _gemma4(reading: Reading, ids: dict[str, int]) -> Reading:
    """llama.cpp runs these pieces by their list of merges, and reads reasoning and tool calls from the printed tags."""
    limits = dict(reading.limits)
    if any("\n" in text and text.strip("\n") for text in ids):
        limits["merges across the edge of a line"] = lambda s: s.update(pre_tokenizer=splitter(LINE_RUNS))
    keys = reading.keys | {"pre": "gemma4"}
    return replace(reading, model="gemma4", keys=keys, limits=limits, forced_bos=ids["<bos>"], shown=_GEMMA4_SHOWN)


def _sentencepiece(spec: Json) -> Reading:
    model = spec["model"]
    normalizers = steps_of(spec.get("normalizer"))
    if not model.get("byte_fallback"):
        raise ValueError("its BPE has neither byte-level tokens nor byte fallback")
    match splits := steps_of(spec.get("pre_tokenizer")):
        case [] | [{"type": "Split", "pattern": {"String": " "}}] if _REPLACE in normalizers:  # no space is left
            space_prefix = _PREPEND in normalizers
            splits = []
        case [{"type": "Metaspace", "replacement": replacement} as step] if replacement == SPACE:
            space_prefix = bool(step.get("add_prefix_space", True) and step.get("prepend_scheme") != "never")
        case _:
            raise ValueError(f"llama.cpp has no SentencePiece tokenizer with the pre-tokenizer {splits}")

    def normalise_with(edit: Callable[[list[Json]], list[Json]], edited: Json) -> None:
        edited["normalizer"] = {"type": "Sequence", "normalizers": edit(steps_of(edited.get("normalizer")))}

    def prefix_always(edited: Json) -> None:
        edited["pre_tokenizer"] = None
        normalise_with(lambda steps: steps + ([_PREPEND] if space_prefix else []) + [_REPLACE], edited)

    limits: Limits = {}
    if others := [step for step in normalizers if step not in (_PREPEND, _REPLACE)]:
        limits[normalisation(others)] = partial(normalise_with, lambda steps: [s for s in steps if s not in others])
    if splits:
        limits["Metaspace's rules for spaces at the start of a text and after special tokens"] = prefix_always
    # llama.cpp merges the best-scoring piece first, so a piece scores by its earliest merge.
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}
    tokens = {
        index: Token(text, TokenType.BYTE if _BYTE.fullmatch(text) else TokenType.NORMAL, -ranks.get(text, 1e9))
        for text, index in model["vocab"].items()
    }
    return Reading(
        "llama", tokens, {"add_space_prefix": space_prefix}, limits, model["vocab"].get(model.get("unk_token"))
    )
