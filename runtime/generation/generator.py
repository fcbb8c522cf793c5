"""From a prompt's ids to a completion."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Floats, Model
from ggufsmith.core.threads import slices
from ggufsmith.defaults import GENERATION_CONTEXT
from ggufsmith.runtime.architectures import context_length
from ggufsmith.runtime.backends.cpu.scores import log_softmax
from ggufsmith.runtime.chat.templates import ChatTemplate
from ggufsmith.runtime.generation.sampling import Sampler, Sampling, likeliest
from ggufsmith.runtime.generation.session import Session
from ggufsmith.runtime.generation.text import TextStream
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prompt:
    ids: Sequence[int]
    sampling: Sampling
    max_tokens: int | None = None  # None: until the context is full
    stops: Sequence[str] = ()
    ignore_eos: bool = False
    log_probs: int | None = None  # score each token, with this many of the likeliest beside it
    echo: bool = False  # score the prompt's tokens too


@dataclass(frozen=True)
class Scored:
    """Log-probabilities are the model's own, before any penalty or temperature."""

    token: int
    log_prob: float | None = None
    likeliest: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Timings:
    load_seconds: float
    prompt_tokens: int
    cached_tokens: int  # of those
    prompt_seconds: float
    generated_tokens: int  # with the token that ended it
    generation_seconds: float

    @property
    def prompt_rate(self) -> float:
        return (self.prompt_tokens - self.cached_tokens) / max(self.prompt_seconds, 1e-9)

    @property
    def generation_rate(self) -> float:
        """The first token comes with the prompt."""
        return max(0, self.generated_tokens - 1) / max(self.generation_seconds, 1e-9)

    def __str__(self) -> str:
        cached = f" ({self.cached_tokens} cached)" if self.cached_tokens else ""
        prompt = f"prompt {self.prompt_tokens} tokens{cached}, {self.prompt_rate:.1f}/s"
        generation = f"generation {self.generated_tokens} tokens, {self.generation_rate:.1f}/s"
        return f"load {self.load_seconds:.2f} s; {prompt}; {generation}"


@dataclass(frozen=True)
class Completion:
    text: str
    ids: list[int]
    finish: Literal["token", "string", "length"]  # what ended it
    stop_string: str | None
    timings: Timings

    def __str__(self) -> str:
        return self.text


Listener = Callable[[str, list[Scored]], object]  # new text, and the tokens since the last call


class Generator:
    """Keeps its cache between completions, and runs only what a prompt adds to it."""

    def __init__(self, model: Model, context: int | None = None, started: float | None = None) -> None:
        started = started or time.perf_counter()
        trained = context_length(model)
        if context is not None and context < 2:
            raise InputError(f"the context length must be at least 2, not {context}")
        self.model = model
        self.tokenizer = Tokenizer(model)
        self.context = context or min(GENERATION_CONTEXT, trained)
        self.template = ChatTemplate.of(model, self.tokenizer)
        self._session = Session(model, self.context)
        self._load_seconds = time.perf_counter() - started

    def text_ids(self, text: str) -> list[int]:
        """An empty text is a start, or failing that an end, of a text."""
        tokenizer = self.tokenizer
        return [*tokenizer.prefix, *tokenizer.encode(text, False)] or tokenizer.role("bos") or tokenizer.role("eos")

    def check(self, prompt: Prompt) -> None:
        source = self.model.source
        if len(prompt.ids) > self.context:
            raise InputError(f"{source}: the prompt has {len(prompt.ids)} tokens, and the context holds {self.context}")
        if not prompt.ids:
            raise InputError(f"{source}: the prompt is empty")
        self.tokenizer.check_ids([*prompt.ids, *prompt.sampling.logit_bias])

    def complete(
        self, prompt: Prompt, listen: Listener = lambda text, tokens: None, check: Callable[[], None] = lambda: None
    ) -> Completion:
        """With `echo`, `listen` first gets the prompt. `check` may raise to stop the work."""
        self.check(prompt)
        session = self._session
        started = time.perf_counter()
        cached = session.rewind([] if prompt.echo else prompt.ids[:-1])
        echoed = [Scored(prompt.ids[0])]
        targets = iter(prompt.ids[1:])
        for states in session.extend(prompt.ids[cached:], check):
            for rows in slices(len(states), 32) if prompt.echo else ():
                check()
                echoed += [
                    _scored(row, token, prompt)
                    for row, token in zip(session.logits(states[rows]), targets, strict=False)
                ]
        logits = session.logits(states[-1:])[0]
        read = time.perf_counter()
        if prompt.echo:
            listen(self.tokenizer.decode(prompt.ids), echoed)

        room = self.context - len(prompt.ids) + 1
        limit = room if prompt.max_tokens is None or prompt.max_tokens < 0 else min(room, prompt.max_tokens)
        sampler = Sampler(prompt.sampling)
        stream = TextStream(prompt.stops)
        ids = list[int]()
        texts = []
        ended = False
        while len(ids) < limit and not (ended or stream.stopped_by):
            if ids:
                logits = session.logits(next(session.extend(ids[-1:], check)))[0]
            ids.append(token := sampler.pick(logits, session.tokens))
            ended = token in self.tokenizer.stops and not prompt.ignore_eos
            texts.append(stream.add(b"" if ended else self.tokenizer.piece(token), ended or len(ids) == limit))
            listen(texts[-1], [] if ended else [_scored(logits, token, prompt)])
        now = time.perf_counter()
        timings = Timings(self._load_seconds, len(prompt.ids), cached, read - started, len(ids), now - read)
        finish: Literal["token", "string", "length"] = "string" if stream.stopped_by else "token" if ended else "length"
        return Completion("".join(texts), ids, finish, stream.stopped_by, timings)


def _scored(logits: Floats, token: int, prompt: Prompt) -> Scored:
    if prompt.log_probs is None:
        return Scored(token)
    log_probs = log_softmax(logits[None].copy())[0]
    return Scored(
        token, float(log_probs[token]), {int(i): float(log_probs[i]) for i in likeliest(log_probs, prompt.log_probs)}
    )
