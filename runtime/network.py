"""What every forward pass has: an embedding, norms, and layers that ask for their matrix products.

A layer is a generator. It yields a `Site` wherever it needs products, and is sent the results.
Whoever drives it decides where the weights come from, and may study the inputs on the way.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Floats, Ints, Model
from ggufsmith.core.threads import parallel_map
from ggufsmith.quant.codec import decode
from ggufsmith.quant.presets import output_name
from ggufsmith.quant.tensors import floats_of
from ggufsmith.runtime import ops
from ggufsmith.runtime.architecture import Hyperparameters
from ggufsmith.runtime.ops import Operations


@dataclass(frozen=True)
class Route:
    """The tokens of a batch that take one branch, and how strongly its result is added to each."""

    rows: Ints
    gains: Floats
    expert: int = 0


@dataclass(frozen=True)
class Site:
    """One input, and the weights that multiply it."""

    names: tuple[str, ...]
    inputs: Floats  # (tokens, columns)
    route: Route
    ends_branch: bool = False  # its one result goes straight into the residual stream


Result = TypeVar("Result")
Steps = Generator[Site, list[Floats], Result]


class Network(ABC):
    """Runs sequences of one length, stacked into the rows of the residual stream `x`."""

    def __init__(self, model: Model, hp: Hyperparameters, length: int) -> None:
        self.model, self.hp, self.length = model, hp, length
        self.ops: Operations = ops
        self.vectors = {name: floats_of(t).ravel() for name, t in model.tensors.items() if t.rows == 1}
        if "position_embd.weight" in model.tensors and length > hp.context_length:
            raise InputError(f"{model.source}: has positions for {hp.context_length} tokens, not {length}")

    @abstractmethod
    def layer(self, x: Floats, index: int, choices: list[Ints]) -> Steps[None]:
        """Updates x in place. Passes that share a `choices` list use the experts that the first one chose."""

    def using(self, operations: Operations) -> Self:
        other = copy.copy(self)
        other.ops = operations
        return other

    def embed(self, tokens: Ints) -> Floats:
        """(sequences, length) ids to the residual stream."""
        tensors, ids = self.model.tensors, tokens.ravel()
        table = tensors["token_embd.weight"]
        if not 0 <= ids.min() <= ids.max() < table.rows:
            raise InputError(f"{self.model.source}: has no embedding for the token {ids.max()}")
        x = np.empty((len(ids), table.columns), np.float32)

        def look_up(rows: slice) -> None:
            if (here := np.flatnonzero((ids >= rows.start) & (ids < rows.stop))).size:
                x[here] = decode(table.read(rows)[ids[here] - rows.start], table.type)

        parallel_map(look_up, table.row_slices())
        x *= self.hp.embedding_scale
        for name, count in (("position_embd.weight", self.length), ("token_types.weight", 1)):
            if name in tensors:
                x.reshape(*tokens.shape, -1)[:] += floats_of(tensors[name].select_rows(0, count))
        return self.norm_if_any(x, "token_embd_norm")

    def output_site(self, x: Floats) -> Site:
        return Site((output_name(self.model),), self.norm_if_any(x, "output_norm"), self.everyone(x))

    def everyone(self, x: Floats) -> Route:
        return Route(np.arange(len(x)), np.full(len(x), self.hp.residual_scale, np.float32))

    def add(self, x: Floats, route: Route, y: Floats) -> None:
        self.ops.add_rows(x, route.rows, route.gains, y)

    def norm(self, x: Floats, name: str) -> Floats:
        weight = self.vectors[name + ".weight"]
        return self._biased(self.ops.normalise(x, weight, self.hp.epsilon, self.hp.architecture.layer_norm), name)

    def norm_if_any(self, x: Floats, name: str) -> Floats:
        return self.norm(x, name) if name + ".weight" in self.vectors else x

    def project(self, inputs: Floats, route: Route, *modules: str, ends_branch: bool = False) -> Steps[list[Floats]]:
        outputs = yield Site(tuple(f"{module}.weight" for module in modules), inputs, route, ends_branch)
        return [self._biased(y, module) for y, module in zip(outputs, modules, strict=True)]

    def _biased(self, y: Floats, module: str) -> Floats:
        if (bias := self.vectors.get(module + ".bias")) is not None:
            y += bias
        return y
