"""Are a file's keys those of its source's own conversion?

Another converter may leave a default unsaid, or say a thing another way. Such a key is judged by its effect.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from gguf import TokenType

from ggufsmith.checks.check import Check
from ggufsmith.core.errors import InputError
from ggufsmith.core.marks import USER_KEYS
from ggufsmith.core.model import Model, Value
from ggufsmith.core.vocabulary import INFILL_SPELLINGS, KEY, SPACE, TEMPLATE_KEY
from ggufsmith.runtime.architectures import network_for
from ggufsmith.runtime.evaluation.pooling import pooling_of
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer

# These may be on one side alone, if the model computes the same either way.
_OPTIONAL = re.compile(
    r"vocab_size|tensor_data_layout|pooling_type|expert_(shared_)?feed_forward_length|classifier\.output_labels"
    r"|attention\.(head_count_kv|key_length|value_length|causal|sliding_window(_pattern)?)"
    r"|rope\.(dimension_count|freq_base(_swa)?|scaling\.(type|factor|original_context_length|attn_factor))"
)
_LOOKS_SPECIAL = re.compile(r"<[|｜].*[|｜]>|<unused\d+>|<pad>|<mask>|<2mass>|\[@BOS@\]")  # to llama.cpp's converter
_STOP_KEYS = tuple(f"{KEY}{role}_token_id" for role in ("eos", "eot", "eom"))


def differing_keys(file: Model, source: Model) -> list[str]:
    """Of those that change what a model does."""
    starts = (f"{source.metadata.get('general.architecture')}.", "tokenizer.", "general.sampling.")
    keys = sorted(key for key in file.metadata.keys() | source.metadata.keys() if key.startswith(starts))
    return [key for key in keys if not _same(file.metadata.get(key), source.metadata.get(key))]


def user_keys(file: Model, source: Model) -> list[str]:
    return [key for key in differing_keys(file, source) if key in file.get(USER_KEYS, list, [])]


def with_keys_of(model: Model, other: Model, keys: list[str]) -> Model:
    """A key that `other` lacks is removed."""
    kept = {key: value for key, value in model.metadata.items() if key not in keys}
    return replace(model, metadata=kept | {key: other.metadata[key] for key in keys if key in other.metadata})


def check_keys(file: Model, source: Model) -> Check:
    failure = next(_faults(file, source), None)
    return Check.of("keys", failure, "they mean what those of the source's own conversion do")


def _same(ours: Value | None, theirs: Value | None) -> bool:
    if isinstance(ours, float) and isinstance(theirs, float):
        return bool(np.isclose(ours, theirs, rtol=1e-6, atol=0))
    if isinstance(ours, np.ndarray) or isinstance(theirs, np.ndarray):
        return np.array_equal(np.asarray(ours), np.asarray(theirs))
    return bool(ours == theirs)


def _faults(file: Model, source: Model) -> Iterator[str]:
    keys = differing_keys(file, source)
    for key in keys:
        ours = file.metadata.get(key)
        theirs = source.metadata.get(key)
        if key.startswith(source.architecture + "."):
            is_optional = (ours is None or theirs is None) and _OPTIONAL.fullmatch(key.partition(".")[2])
            is_fault = not (is_optional and _effect(with_keys_of(source, file, [key])) == _effect(source))
        elif key.startswith(TEMPLATE_KEY):
            is_fault = key == TEMPLATE_KEY + ".rerank"  # the others are rendered
        else:  # the token checks see what a missing key does
            is_judged_below = key.removeprefix(KEY) in ("tokens", "token_type", "scores", "merges", "pre")
            is_fault = not (ours is None or theirs is None or is_judged_below or key in _STOP_KEYS)
        if is_fault:
            yield f"{key} is {_shown(ours)}, and in the source's conversion {_shown(theirs)}"
    if any(key.startswith(KEY) for key in keys):
        yield from _vocabulary_faults(Tokenizer(file), Tokenizer(source), [key.removeprefix(KEY) for key in keys])


def _shown(value: Value | None) -> str:
    return "absent" if value is None else f"{value:g}" if isinstance(value, float) else f"{value!s:.60}"


def _effect(model: Model) -> object:
    try:
        return network_for(model), pooling_of(model)
    except InputError as error:
        return str(error)


def _vocabulary_faults(ours: Tokenizer, theirs: Tokenizer, keys: list[str]) -> Iterator[str]:
    if len(ours.tokens) != len(theirs.tokens):
        yield f"it has {len(ours.tokens)} tokens, and its source {len(theirs.tokens)}"
        return
    used = theirs.types != TokenType.UNUSED
    for index in np.flatnonzero(used).tolist() if "tokens" in keys else ():
        if ours.tokens[index].replace(SPACE, " ") != theirs.tokens[index].replace(SPACE, " "):
            yield f"token {index} is {ours.tokens[index]!r}, and in the source {theirs.tokens[index]!r}"
    for index in np.flatnonzero(used & (ours.types != theirs.types)).tolist():
        if not _are_alike(ours, theirs, index):
            yield f"the token {theirs.tokens[index]!r} has the type {ours.types[index]}, not {theirs.types[index]}"
    for role in INFILL_SPELLINGS:
        if ours.infill_token(role) != theirs.infill_token(role):
            yield f"{KEY}{role}_token_id is not the source's"
    if changed := [key for key in ("scores", "merges", "pre") if key in keys]:
        for index in np.flatnonzero(theirs.types == TokenType.NORMAL).tolist():
            word = theirs.piece(index).decode(errors="ignore")
            if ours.encode(word, False) != theirs.encode(word, False):
                yield f"{KEY}{changed[0]} is not the source's, and {word!r} gets other ids"


def _are_alike(ours: Tokenizer, theirs: Tokenizer, index: int) -> bool:
    """The differences between our types and those of llama.cpp's converter."""
    types = int(ours.types[index]), int(theirs.types[index])
    if types == (TokenType.CONTROL, TokenType.USER_DEFINED):
        return bool(_LOOKS_SPECIAL.fullmatch(theirs.tokens[index]))
    if set(types) == {TokenType.USER_DEFINED, TokenType.NORMAL}:
        return ours.kind == "llama" and ours.piece(index) == theirs.piece(index)
    return set(types) == {TokenType.UNKNOWN, TokenType.CONTROL}
