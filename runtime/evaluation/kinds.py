"""What users feel: the divergence on each kind of text, and whether greedy decoding still says the same."""

import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufsmith.core.files import read_text
from ggufsmith.core.model import Floats, Model
from ggufsmith.core.progress import Advance, progress
from ggufsmith.data import EVALUATION_TEXT, KINDS
from ggufsmith.defaults import LONG_CONTEXT
from ggufsmith.runtime.architectures import context_length, network_for
from ggufsmith.runtime.chat.prompts import Prompter
from ggufsmith.runtime.evaluation.metrics import Evaluation, state_scores
from ggufsmith.runtime.generation.batched import continuations, is_bound_by_disk
from ggufsmith.runtime.generation.sampling import Sampling
from ggufsmith.runtime.network import Network
from ggufsmith.runtime.passes.sequences import Tree, passes_of

GREEDY_TOKENS = 32
KINDS_TOKENS = 9000  # about, in all the passages
_UNSCORED = 8  # tokens at a passage's start
_LONG_SCORED = 512  # tokens at the end of the long text
_GREEDY = "greedy"


class _Passage(NamedTuple):
    kind: str
    tokens: list[int]
    first: int  # of the tokens that are scored


def with_kinds(base: Model, models: Sequence[Model], results: Sequence[Evaluation]) -> list[Evaluation]:
    """Each model's result, with those figures added. A kind that the base cannot take is left out."""
    prompter = Prompter(base)
    book = tomllib.loads(read_text(KINDS))
    passages = [*_plain(prompter, book), *_chats(prompter, book), *_greedy(base, prompter, book), _long(prompter)]
    passages = [passage for passage in passages if passage.first < len(passage.tokens) <= context_length(base)]
    if not passages:
        return list(results)
    networks = [network_for(model, max(len(p.tokens) for p in passages)) for model in (base, *models)]
    with progress("kinds", sum(len(p.tokens) for p in passages) * sum(len(n.layers) for n in networks)) as advance:
        states = [_states(network, passages, advance) for network in networks]
    targets = np.concatenate([passage.tokens[passage.first :] for passage in passages])
    scores = state_scores(networks, states, targets, lambda _: None)[1:]
    return [_summarised(result, passages, own) for result, own in zip(results, scores, strict=True)]


def _states(network: Network, passages: list[_Passage], advance: Advance) -> Floats:
    """Those that predict the scored tokens."""
    trees = [Tree(passage.tokens[:-1]) for passage in passages]
    states = (own for part in passes_of(network, trees, advance) for own in part)
    return np.concatenate([own[passage.first - 1 :] for own, passage in zip(states, passages, strict=True)])


def _summarised(result: Evaluation, passages: list[_Passage], scores: NDArray[np.float64]) -> Evaluation:
    """Fed the base's greedy tokens, a model would have written them itself for as long as it agrees on each."""
    _, klds, agrees = scores
    counts = [len(passage.tokens) - passage.first for passage in passages]
    kind_of = np.repeat([passage.kind for passage in passages], counts)
    kinds = {p.kind: float(klds[kind_of == p.kind].mean()) for p in passages if p.kind != _GREEDY}
    parts = zip(passages, np.split(agrees, np.cumsum(counts[:-1], dtype=int)), strict=True)
    if not (runs := [np.cumprod(own) for passage, own in parts if passage.kind == _GREEDY]):
        return replace(result, kinds=kinds)
    whole = float(np.mean([run[-1] for run in runs]))
    return replace(result, kinds=kinds, greedy=whole, greedy_tokens=float(np.mean([run.sum() for run in runs])))


def _plain(prompter: Prompter, book: dict[str, Any]) -> Iterator[_Passage]:
    for kind, texts in book["passages"].items():
        yield from (_Passage(kind, prompter.opening(text), _UNSCORED) for text in texts)


def _chats(prompter: Prompter, book: dict[str, Any]) -> Iterator[_Passage]:
    """From the first answer on. Where the template has no tools, the chats do without."""
    tools = book["tools"] if prompter.takes(book["tools"]) else []
    for chat in book["chats"]:
        function = {"name": book["tools"][0]["function"]["name"], "arguments": {"city": chat["city"]}}
        call = {"id": "a1b2c3d4e", "type": "function", "function": function}
        called = [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "name": function["name"], "content": chat["result"]},
        ]
        turns = [
            {"role": "user", "content": chat["question"]},
            *(called if tools else ()),
            {"role": "assistant", "content": chat["answer"]},
            {"role": "user", "content": chat["follow_up"]},
            {"role": "assistant", "content": chat["second_answer"]},
        ]
        whole = prompter.conversation(turns, prompt=False, tools=tools)
        asked = prompter.conversation(turns[:1], prompt=False, tools=tools)
        yield _Passage("chat with tools" if tools else "chat", whole, max(1, len(asked)))


def _greedy(base: Model, prompter: Prompter, book: dict[str, Any]) -> Iterator[_Passage]:
    prompts = [*map(prompter.opening, book["openings"]), *map(prompter.question, book["questions"])]
    prompts = [prompt for prompt in prompts if 0 < len(prompt) <= context_length(base) - GREEDY_TOKENS]
    if prompts and not is_bound_by_disk(base):
        answers = continuations(base, prompts, GREEDY_TOKENS, Sampling(0), prompter.tokenizer.stops.__contains__)
        yield from (_Passage(_GREEDY, a + b, len(a)) for a, b in zip(prompts, answers, strict=True))


def _long(prompter: Prompter) -> _Passage:
    tokens = prompter.opening(read_text(EVALUATION_TEXT))[:LONG_CONTEXT]
    return _Passage("long context", tokens, LONG_CONTEXT - _LONG_SCORED)
