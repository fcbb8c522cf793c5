"""Records operations, so that a gradient can be taken back through them.

An operation's gradient is called with the same arguments just before it, keeps what it needs, and returns a `Pull`.
Most operations work in place, so an array's gradient is likewise one buffer that each step back rewrites.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ggufsmith.core.model import Floats, Ints
from ggufsmith.runtime.backends.operations import Backend


class Rows(NamedTuple):
    """A gradient that is zero outside these rows."""

    rows: Ints
    values: Floats


# From the gradient at each result, which it may overwrite, to those at the first arguments.
Pull = Callable[..., Sequence[Floats | Rows | None]]
Gradient = TypeVar("Gradient", bound=Callable[..., Pull])

GRADIENTS: dict[str, Callable[..., Pull]] = {}
CONSTANT = frozenset({
    "choose_experts", "column_squares", "each", "free_memory", "get", "lowered_precision", "moments", "pack",
    "pack_resident", "put", "row_squares", "zeros_like",
})  # fmt: skip


def gradient_of(operation: Callable[..., Any]) -> Callable[[Gradient], Gradient]:
    def register(gradient: Gradient) -> Gradient:
        GRADIENTS[operation.__name__] = gradient
        return gradient

    return register


class Tape:
    """Stands in for a back end whose arrays are NumPy's."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._steps: list[Callable[[], Any]] = []
        self._gradients: dict[int, tuple[Floats, Floats]] = {}  # by id, with the array, so that no other takes its id

    def __getattr__(self, name: str) -> Any:
        operation = getattr(self._backend, name)
        return operation if name in CONSTANT else partial(self._recorded, operation, GRADIENTS[name])

    def record(self, step: Callable[[], Any]) -> None:
        self._steps.append(step)

    def give(self, x: Floats, gradient: Floats | Rows) -> None:
        if isinstance(gradient, Rows):
            whole = self.take(x)
            whole[gradient.rows] += gradient.values
            self._gradients[id(x)] = x, whole
        elif id(x) in self._gradients:
            self._gradients[id(x)][1][:] += gradient
        else:
            self._gradients[id(x)] = x, gradient

    def take(self, x: Floats) -> Floats:
        return self._gradients.pop(id(x))[1] if self.reaches(x) else np.zeros(x.shape, np.float32)

    def reaches(self, x: Floats) -> bool:
        return id(x) in self._gradients

    def rewind(self) -> Iterator[Any]:
        """Takes each step back, and yields what any returns."""
        while self._steps:
            if (result := self._steps.pop()()) is not None:
                yield result

    def _recorded(
        self, operation: Callable[..., Any], gradient: Callable[..., Pull], *inputs: Any, **named: Any
    ) -> Any:
        pull = gradient(*inputs, **named)
        result = operation(*inputs, **named)

        def back() -> None:
            pulled = pull(*map(self.take, result if isinstance(result, list) else [result]))
            for x, part in zip(inputs, pulled, strict=False):
                if part is not None:
                    self.give(x, part)

        self.record(back)
        return result
