"""The loaded model, and the one thread that runs it. Requests take turns, so none can change another's answer."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ggufsmith.core.errors import InputError
from ggufsmith.pipeline.machine import use_machine
from ggufsmith.runtime.architectures import generates
from ggufsmith.runtime.evaluation.embedding import Embedder
from ggufsmith.runtime.generation.generator import Generator
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer
from ggufsmith.source import Source, weights_of

QUEUE_LIMIT = 64

Json = dict[str, Any]


class Abandoned(Exception):
    """The client has left."""


@dataclass(frozen=True)
class Done:
    result: Json | None  # None after a stream


@dataclass
class Call:
    """`send` gets any parts of a stream, and then a `Done` or an exception."""

    work: Callable[["Call"], Json | None]
    send: Callable[[Json | Done | Exception], object]
    abandoned: bool = False
    created: int = field(default_factory=lambda: int(time.time()))

    def check(self, progress: float = 0) -> None:
        if self.abandoned:
            raise Abandoned


class Engine:
    def __init__(self, source: Source, context: int | None, device: str, threads: int | None, started: float) -> None:
        self.name = source.name
        self.model = weights_of(source)
        self._threads = threads
        self._device = device
        self.model = replace(self.model, source=source.name)  # clients see errors, and are not shown paths
        self._generator = Generator(self.model, context, started) if generates(self.model) else None
        self.tokenizer = self._generator.tokenizer if self._generator else Tokenizer(self.model)
        self.embedder = Embedder(self.model, self.tokenizer, self._generator.context if self._generator else context)
        self._calls = queue.Queue[Call | None](QUEUE_LIMIT)
        self._current: Call | None = None
        threading.Thread(target=self._work, daemon=True).start()

    @property
    def generator(self) -> Generator:
        if self._generator is None:
            raise InputError(f"{self.name}: an encoder or an embedder cannot generate text")
        return self._generator

    def submit(self, call: Call) -> None:
        """Raises `queue.Full` past the limit."""
        self._calls.put_nowait(call)

    def close(self) -> None:
        for call in (*list(self._calls.queue), self._current):
            if call:
                call.abandoned = True
        self._calls.put(None)

    def _work(self) -> None:
        with use_machine(self._threads, self._device):
            while call := self._calls.get():
                self._current = call
                try:
                    call.check()
                    call.send(Done(call.work(call)))
                except Exception as error:  # the client is told, and the next one is served
                    with suppress(RuntimeError):  # unless the server has stopped
                        call.send(error)
