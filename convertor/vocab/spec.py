"""What every model in the tokenizers library's format has: added tokens, a frame, and a way to be run."""

import base64
import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from gguf import TokenType

from ggufsmith.convertor.vocab.settings import Json, Settings
from ggufsmith.convertor.vocab.splitting import steps_of
from ggufsmith.convertor.vocab.vocabulary import Encoder, PairEncoder, Token
from ggufsmith.core.errors import blame
from ggufsmith.core.model import Value
from ggufsmith.core.vocabulary import character_map

Limits = dict[str, Callable[[Json], object]]  # each with the edit that takes it out of a spec

PLAIN_MATCHING = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
UNSPELLED = 1 << 30  # ids from here on stand for bytes that the vocabulary lacks
CHARACTER_MAP = "character_map"  # a field of our own: a table for SentencePiece to apply beforehand


@dataclass(frozen=True)
class Reading:
    """What one kind of model makes of a spec, before its added tokens."""

    model: str
    tokens: dict[int, Token]
    keys: dict[str, Value]
    limits: Limits
    unknown: int | None = None
    forced_bos: int | None = None  # what llama.cpp puts before every text, whatever the file says
    shown: tuple[str, ...] = ()  # special tokens that an answer must keep when it is printed


def added_tokens(spec: Json, settings: Settings, ids: dict[str, int], unknown: int | None) -> dict[int, Token]:
    """Also brings the tokens that the settings add into the spec."""
    added = {ids[text]: {"content": text, "special": True} for text in settings.special if text in ids}
    for index, token in [*((t["id"], t) for t in spec.get("added_tokens") or []), *settings.added.items()]:
        added[index] = added.get(index, {}) | token
    spec["added_tokens"] = [
        {**PLAIN_MATCHING, "special": token["content"] in settings.special, **token, "id": index}
        for index, token in sorted(added.items())
    ]
    tokens = {}
    for token in spec["added_tokens"]:
        kind = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        tokens[token["id"]] = Token(token["content"], TokenType.UNKNOWN if token["id"] == unknown else kind)
        ids.setdefault(token["content"], token["id"])  # else the library would renumber it across any gap
    return tokens


def frame_of(spec: Json) -> tuple[list[int], list[int]]:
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
            before = [step["cls"][1]]
            after = [step["sep"][1]]
    return before, after


def framing(before: list[int], after: list[int]) -> Json:
    """The post-processor that puts these around a text."""
    sides = {name: ids for name, ids in (("before", before), ("after", after)) if ids}
    marks = {name: [{"SpecialToken": {"id": name, "type_id": 0}}] for name in sides}
    return {
        "type": "TemplateProcessing",
        "single": [*marks.get("before", []), {"Sequence": {"id": "A", "type_id": 0}}, *marks.get("after", [])],
        "pair": [],
        "special_tokens": {name: {"id": name, "ids": ids, "tokens": [name] * len(ids)} for name, ids in sides.items()},
    }


def normalisation(steps: list[Json]) -> str:
    return f"{' and '.join(step['type'] for step in steps)} normalisation"


def source_encoder(path: Path, spec: Json, limits: Limits, without: Collection[str]) -> Encoder:
    encode = source_pair_encoder(path, spec, limits, without)
    return lambda text: encode(text, None)[0]


def source_pair_encoder(path: Path, spec: Json, limits: Limits, without: Collection[str]) -> PairEncoder:
    from tokenizers import Tokenizer

    edited = json.loads(json.dumps(spec)) | {"truncation": None, "padding": None}
    edited["model"]["dropout"] = None
    for name in without:
        limits[name](edited)
    prepare = character_map(base64.b64decode(edited.pop(CHARACTER_MAP, "")), path)
    with blame(path, Exception):  # the library raises nothing narrower
        tokenizer = Tokenizer.from_str(json.dumps(edited))

    def encode(first: str, second: str | None) -> tuple[list[int], list[int]]:
        encoding = tokenizer.encode(prepare(first), second and prepare(second))
        kept = [(index, kind) for index, kind in zip(encoding.ids, encoding.type_ids, strict=True) if index < UNSPELLED]
        return [index for index, _ in kept], [kind for _, kind in kept]

    return encode
