"""Calibration text that the model writes itself. A Hessian needs many tokens for each column, and of every kind."""

import logging
import random
import tomllib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ggufsmith.core.files import read_text
from ggufsmith.core.model import Ints, Model
from ggufsmith.core.threads import Item
from ggufsmith.data import CALIBRATION_TEXT, PROMPTS
from ggufsmith.defaults import CALIBRATION_TOKENS, LONG_CONTEXT
from ggufsmith.runtime.architectures import context_length, generates, network_for
from ggufsmith.runtime.backends.operations import Precision
from ggufsmith.runtime.chat.prompts import Prompter
from ggufsmith.runtime.generation.batched import continuations, is_bound_by_disk
from ggufsmith.runtime.generation.sampling import Sampling
from ggufsmith.runtime.modules.linear import Linear
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)

ANSWER_TOKENS = 160  # each is one more reading of all the weights
_TOKENS_PER_COLUMN = 10
_RAREST_SHARE = 0.5  # of an even share of the tokens, that a rare expert is taken to get
_LEAST_TOKENS = 3 * LONG_CONTEXT
_SAMPLING = Sampling(temp=1.0, top_k=200, top_p=1.0, min_p=0.0, frequency_penalty=0.1)


class OwnText(NamedTuple):
    chunks: Ints  # (chunks, context)
    long: Ints  # (1 or 0, LONG_CONTEXT)

    @property
    def tokens(self) -> int:
        return self.chunks.size + self.long.size


def own_tokens(model: Model, bundled: Ints, most_chunks: int | None) -> int:
    """How many to add to these chunks of the bundled text."""
    if not generates(model):
        return 0
    if most_chunks is None:
        wanted = min(max(_TOKENS_PER_COLUMN * _hungriest(model), bundled.size + _LEAST_TOKENS), CALIBRATION_TOKENS)
    else:
        wanted = most_chunks * bundled.shape[1]
    chunks = max(0, wanted - bundled.size) // bundled.shape[1]
    if chunks and is_bound_by_disk(model):
        log.warning("%s: it is too large for this machine to write its own calibration text", model.source)
        return 0
    return int(chunks * bundled.shape[1])


def _hungriest(model: Model) -> int:
    """The most tokens that it takes to give any matrix one for each of its columns."""

    def tokens(linear: Linear) -> float:
        share = _RAREST_SHARE * linear.active / linear.weight.matrices if linear.stacked_by == "expert" else 1
        return linear.weight.columns / share

    return int(max(tokens(linear) for layer in network_for(model).layers for linear in layer.all_of(Linear)))


def write_text(model: Model, tokens: int) -> str:
    """Prompts and their answers, with control tokens spelled out. It is shorter where answers end early."""
    prompter = Prompter(model)
    tokenizer = prompter.tokenizer
    book = tomllib.loads(read_text(PROMPTS))
    context = min(context_length(model), LONG_CONTEXT)
    answer = min(ANSWER_TOKENS, context // 2)
    prompts = [_long_prompt(prompter, book, LONG_CONTEXT - answer)] if _has_long(model, tokens) else []
    left = tokens - LONG_CONTEXT * len(prompts)
    for prompt in _prompts(prompter, book):
        if left <= 0:
            break
        prompts.append(prompt[answer - context :])
        left -= len(prompts[-1]) + answer
    answers = continuations(model, prompts, answer, _SAMPLING, tokenizer.stops.__contains__, Precision.ROUGH)
    return "\n\n".join(tokenizer.decode(a + b, special=True) for a, b in zip(prompts, answers, strict=True))


def cut_text(model: Model, text: str, tokens: int, context: int) -> OwnText:
    """Of what `write_text` gave for so many tokens."""
    tokenizer = Tokenizer(model)
    ids = np.array(tokenizer.encode(text, add_special=False)[:tokens], np.int32)

    def cut(ids: Ints, length: int) -> Ints:
        chunks = ids[: len(ids) // length * length].reshape(-1, length)
        chunks[:, : len(tokenizer.prefix)] = tokenizer.prefix
        return chunks

    long = cut(ids[: LONG_CONTEXT * _has_long(model, tokens)], LONG_CONTEXT)
    return OwnText(cut(ids[long.size :], context), long)


def _has_long(model: Model, tokens: int) -> bool:
    return context_length(model) >= LONG_CONTEXT and tokens >= 2 * LONG_CONTEXT


def _long_prompt(prompter: Prompter, book: dict[str, Any], tokens: int) -> list[int]:
    question = book["long"]["question"]
    room = max(0, tokens - len(prompter.question(question)))
    passages = prompter.tokenizer.encode(read_text(CALIBRATION_TEXT)[-10 * tokens :], False, False)[:room]
    return prompter.question(question.format(document=prompter.tokenizer.decode(passages)))[-tokens:]


def _prompts(prompter: Prompter, book: dict[str, Any]) -> Iterator[list[int]]:
    """Without end, and with each kind at its share from the start."""
    rng = random.Random(0)
    fields = _Fields({name: _dealt(values, rng) for name, values in book["fields"].items()})
    kinds = book["kinds"]
    forms = {
        name: _dealt([(form, text) for form in ("openings", "questions") for text in kind.get(form, ())], rng)
        for name, kind in kinds.items()
    }
    given = dict.fromkeys(kinds, 0.5)
    while True:
        name = min(kinds, key=lambda name: given[name] / kinds[name]["share"])
        given[name] += 1
        form, text = next(forms[name])
        text = text.format_map(fields)
        if form == "openings":
            yield prompter.opening(text)
        else:
            tools = book["tools"] if kinds[name].get("has_tools") else ()
            yield prompter.question(text, kinds[name].get("thinks", False), tools)


class _Fields(dict[str, Any]):
    """Each look-up deals the next value."""

    def __getitem__(self, name: str) -> Any:
        return next(super().__getitem__(name))


def _dealt(deck: Sequence[Item], rng: random.Random) -> Iterator[Item]:
    while True:
        yield from rng.sample(deck, len(deck))
