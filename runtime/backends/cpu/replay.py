"""Records the kernel calls of a forward pass, so that later tokens skip the Python around them.

A recorded pass may change arrays only through `call` and `call_numpy`. Whatever differs from token to token must
reach the kernels in an array, which the next token overwrites.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, ParamSpec

import numpy as np

from ggufsmith.runtime.backends.cpu.isa import kernels

Program = list[Callable[[], object]]
Arguments = ParamSpec("Arguments")

_program: ContextVar[Program | None] = ContextVar("program", default=None)


def call(kernel: Callable[Arguments, None], *arguments: Arguments.args, **named: Arguments.kwargs) -> None:
    kernel(*arguments, **named)
    if (program := _program.get()) is not None:
        views: Any = [kernels.view_of(value) if isinstance(value, np.ndarray) else value for value in arguments]
        program.append(partial(kernel, *views, **named))


def call_numpy(function: Callable[..., object], *arguments: object) -> None:
    function(*arguments)
    if (program := _program.get()) is not None:
        program.append(partial(function, *arguments))


@contextmanager
def recording() -> Iterator[Program]:
    program: Program = []
    token = _program.set(program)
    try:
        yield program
    finally:
        _program.reset(token)
