"""Reads the tokenizers library's format: byte-level BPE, or SentencePiece restated as BPE."""

import json
import re
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from gguf import TokenType

from ggufsmith.convertor.vocab.settings import Json, Settings
from ggufsmith.convertor.vocab.splitting import LOWER, UPPER, WHOLE_WORD_NAMES, pre_name, steps_of
from ggufsmith.convertor.vocab.vocabulary import LEFT_OUT, Encoder, Token, Vocabulary, storable
from ggufsmith.core.errors import blame
from ggufsmith.core.files import read_json, read_text
from ggufsmith.core.vocabulary import BYTE_CHARACTERS, SPACE

Limits = dict[str, Callable[[Json], object]]  # each with the edit that takes it out of a spec

_PREPEND = {"type": "Prepend", "prepend": SPACE}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_PLAIN_MATCHING = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_UNSPELLED = 1 << 30  # ids from here on stand for bytes that the vocabulary lacks


def spec_from_merges(path: Path, settings: Settings) -> Json:
    """GPT-2's vocab.json and merges.txt, as a tokenizer.json would state them."""
    lines = read_text(path.with_name("merges.txt")).split("\n")
    vocab, end = read_json(path), "<|endoftext|>"
    spec: Json = {
        "model": {"type": "BPE", "vocab": vocab, "merges": [m for m in lines if m and m[:8] != "#version"]},
        "added_tokens": [{"id": vocab[end], "content": end, "special": True}] if end in vocab else [],
        "pre_tokenizer": {
            "type": "ByteLevel",
            "add_prefix_space": bool(settings.values.get("add_prefix_space")),
            "trim_offsets": True,
        },
    }
    if settings.values.get("add_bos_token"):
        bos = settings.roles.get("bos", end)
        spec["post_processor"] = {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
            "pair": [],
            "special_tokens": {bos: {"id": bos, "ids": [vocab[bos]], "tokens": [bos]}},
        }
    return spec


def vocabulary_from_spec(spec: Json, path: Path, settings: Settings, rows: int) -> Vocabulary:
    model, splits = spec["model"], steps_of(spec.get("pre_tokenizer"))
    byte_level = any(step["type"] == "ByteLevel" for step in splits)
    if model.get("type", "BPE") != "BPE" or not (byte_level or model.get("byte_fallback")):
        raise ValueError(f"a {model.get('type')} tokenizer that is neither byte-level nor SentencePiece BPE")
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise ValueError("llama.cpp has no BPE with marks for the start or end of a word")
    model["merges"] = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]

    every_token = _tokens(spec, settings, byte_level)
    tokens, limits = storable(every_token, rows, path), dict[str, Callable[[Json], object]]()
    merges = model["merges"]
    if len(tokens) < len(every_token):
        limits[LEFT_OUT] = partial(_keep_only, tokens)
        merges = _merges_within(merges, tokens)
    if any(token[flag] for token in spec["added_tokens"] for flag in _PLAIN_MATCHING):
        limits["added tokens that take the spaces beside them, or match only whole or normalised words"] = lambda s: [
            token.update(_PLAIN_MATCHING) for token in s["added_tokens"]
        ]

    whole_words, space_prefix = bool(model.get("ignore_merges")), False
    if byte_level:
        pre = pre_name(splits, whole_words)
        limits |= _byte_level_limits(spec, pre)
    else:
        pre, space_prefix = "default", _adds_space_prefix(spec)
        limits |= _sentencepiece_limits(spec, space_prefix)
    if whole_words != (pre in WHOLE_WORD_NAMES):
        limits["whether words in the vocabulary skip the merges"] = lambda s: s["model"].update(
            ignore_merges=not whole_words
        )
    return Vocabulary(
        "gpt2" if byte_level else "llama",
        pre,
        tokens,
        [f"{left} {right}" for left, right in merges] if byte_level else [],
        space_prefix,
        *_frame(spec),
        list(limits),
        partial(_encoder, path, spec, limits),
    )


def _tokens(spec: Json, settings: Settings, byte_level: bool) -> dict[int, Token]:
    """Every token by id. Also brings the tokens that the settings add into the spec."""
    model = spec["model"]
    vocab = model["vocab"]
    added = {vocab[text]: {"content": text, "special": True} for text in settings.special if text in vocab}
    for index, token in [*((t["id"], t) for t in spec.get("added_tokens") or []), *settings.added.items()]:
        added[index] = added.get(index, {}) | token
    spec["added_tokens"] = [
        {**_PLAIN_MATCHING, "special": token["content"] in settings.special, **token, "id": index}
        for index, token in sorted(added.items())
    ]

    if byte_level:
        tokens = {index: Token(text, TokenType.NORMAL) for text, index in vocab.items()}
    else:  # llama.cpp merges the best-scoring piece first, so a piece scores by its earliest merge
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}
        tokens = {
            index: Token(text, TokenType.BYTE if _BYTE.fullmatch(text) else TokenType.NORMAL, -ranks.get(text, 1e9))
            for text, index in vocab.items()
        }
    for token in spec["added_tokens"]:
        text, kind = token["content"], TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        is_unknown = not byte_level and text == model.get("unk_token")
        tokens[token["id"]] = Token(text, TokenType.UNKNOWN if is_unknown else kind)
        vocab.setdefault(text, token["id"])  # else the library would renumber it across any gap
    return tokens


def _merges_within(merges: list[list[str]], tokens: dict[int, Token]) -> list[list[str]]:
    texts = {token.text for token in tokens.values()}
    return [[left, right] for left, right in merges if {left, right, left + right} <= texts]


def _keep_only(tokens: dict[int, Token], spec: Json) -> None:
    model = spec["model"]
    model["vocab"] = {text: index for text, index in model["vocab"].items() if index in tokens}
    model["merges"] = _merges_within(model["merges"], tokens)
    spec["added_tokens"] = [token for token in spec["added_tokens"] if token["id"] in tokens]


def _normalisation(steps: list[Json]) -> str:
    return f"{' and '.join(step['type'] for step in steps)} normalisation"


def _byte_level_limits(spec: Json, pre: str) -> Limits:
    limits: Limits = {}
    if normalizers := steps_of(spec.get("normalizer")):
        limits[_normalisation(normalizers)] = lambda s: s.update(normalizer=None)
    if steps_of(spec["pre_tokenizer"])[-1].get("add_prefix_space"):
        limits["a space put before the text"] = lambda s: steps_of(s["pre_tokenizer"])[-1].update(
            add_prefix_space=False
        )
    if missing := sorted(set(BYTE_CHARACTERS.values()) - spec["model"]["vocab"].keys()):
        limits["merges across a byte that the vocabulary lacks"] = lambda s: s["model"]["vocab"].update(
            {character: _UNSPELLED + index for index, character in enumerate(missing)}
        )

    def ascii_cases(edited: Json) -> None:
        pattern = steps_of(edited["pre_tokenizer"])[0]["pattern"]
        pattern["Regex"] = pattern["Regex"].replace(UPPER, r"[^\P{L}a-z]").replace(LOWER, r"[^\P{L}A-Z]")

    if pre in ("gpt-4o", "tekken"):
        limits["word splitting by letter case and marks beyond ASCII"] = ascii_cases
    return limits


def _adds_space_prefix(spec: Json) -> bool:
    normalizers = steps_of(spec.get("normalizer"))
    match steps_of(spec.get("pre_tokenizer")):
        case [] if _REPLACE in normalizers:
            return _PREPEND in normalizers
        case [{"type": "Metaspace", "replacement": replacement} as step] if replacement == SPACE:
            return bool(step.get("add_prefix_space", True) and step.get("prepend_scheme") != "never")
        case steps:
            raise ValueError(f"llama.cpp has no SentencePiece tokenizer with the pre-tokenizer {steps}")


def _sentencepiece_limits(spec: Json, space_prefix: bool) -> Limits:
    def normalise_with(edit: Callable[[list[Json]], list[Json]], edited: Json) -> None:
        edited["normalizer"] = {"type": "Sequence", "normalizers": edit(steps_of(edited.get("normalizer")))}

    def prefix_always(edited: Json) -> None:
        edited["pre_tokenizer"] = None
        normalise_with(lambda steps: steps + [_PREPEND] * space_prefix + [_REPLACE], edited)

    limits: Limits = {}
    if others := [step for step in steps_of(spec.get("normalizer")) if step not in (_PREPEND, _REPLACE)]:
        limits[_normalisation(others)] = partial(normalise_with, lambda steps: [s for s in steps if s not in others])
    if spec.get("pre_tokenizer"):
        limits["Metaspace's rules for spaces at the start of a text and after special tokens"] = prefix_always
    return limits


def _frame(spec: Json) -> tuple[int | None, int | None]:
    """The tokens that the post-processor puts before and after a text."""
    before: list[int] = []
    after: list[int] = []
    for step in steps_of(spec.get("post_processor")):
        if step["type"] == "TemplateProcessing":
            side = before
            for item in step["single"]:
                if "Sequence" in item:
                    side = after
                else:
                    side += step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
        elif step["type"] != "ByteLevel":  # BERT's and RoBERTa's
            before, after = [step["cls"][1]], [step["sep"][1]]
    if len(before) > 1 or len(after) > 1:
        raise ValueError("it adds several tokens at one end of a text, and llama.cpp adds at most one")
    return next(iter(before), None), next(iter(after), None)


def _encoder(path: Path, spec: Json, limits: Limits, without: Collection[str]) -> Encoder:
    from tokenizers import Tokenizer

    edited = json.loads(json.dumps(spec)) | {"truncation": None, "padding": None}
    edited["model"]["dropout"] = None
    for name in without:
        limits[name](edited)
    with blame(path, Exception):  # the library raises nothing narrower
        tokenizer = Tokenizer.from_str(json.dumps(edited))
    return lambda text: [index for index in tokenizer.encode(text).ids if index < _UNSPELLED]
