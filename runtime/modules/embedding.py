"""Tables whose rows are looked up."""

from dataclasses import dataclass

import numpy as np

from ggufsmith.core.memory import new_floats
from ggufsmith.core.model import Floats, Ints, Tensor
from ggufsmith.core.threads import parallel_map
from ggufsmith.quant.formats.codec import decode
from ggufsmith.runtime.backends.operations import Activation, Array
from ggufsmith.runtime.modules.batch import Batch, Sink
from ggufsmith.runtime.modules.layer import Body
from ggufsmith.runtime.modules.linear import Linear, Steps, project, write
from ggufsmith.runtime.modules.module import Module
from ggufsmith.runtime.modules.norm import Norm


@dataclass(frozen=True)
class Table(Module):
    name: str
    weight: Tensor
    scale: float = 1.0

    def rows(self, ids: Ints) -> Floats:
        """Reads only the runs of rows that hold some."""
        table = self.weight
        out = new_floats(len(ids), table.columns)
        order = np.argsort(ids, kind="stable")

        def look_up(places: Ints) -> None:
            first = int(ids[places[0]])
            run = table.read(slice(first, int(ids[places[-1]]) + 1))
            out[places] = decode(run[ids[places] - first], table.type)

        runs = ids[order] // table.slice_rows
        parallel_map(look_up, [order] if runs[0] == runs[-1] else np.split(order, np.flatnonzero(np.diff(runs)) + 1))
        out *= self.scale
        return out


@dataclass(frozen=True)
class Lookup(Module):
    """Side values that come from the tokens alone. They share the table's columns evenly."""

    table: Table
    names: tuple[str, ...]
    ahead: int = 0  # how many positions later the token is

    def values(self, tokens: Ints) -> dict[str, Floats]:
        """`tokens` is (sequences, length). Past its end, a sequence starts again."""
        rows = self.table.rows(np.roll(tokens, -self.ahead, axis=1).ravel())
        return dict(zip(self.names, np.hsplit(rows, len(self.names)), strict=True))


@dataclass(frozen=True)
class LayerEmbedding(Body):
    """Gemma 4's: a layer's own embedding of the token, and a projection of the main one, under a gate."""

    own: str  # the names of the side values
    main: str
    projection: Linear
    norm: Norm
    gate: Linear
    output: Linear

    def add(self, batch: Batch, h: Array, sink: Sink) -> Steps[None]:
        ops = batch.ops
        (projected,) = yield from project(batch, batch.side[self.main], sink.route, self.projection)
        projected = self.norm(batch, ops.scale(projected, h.shape[1] ** -0.5))
        embedded = ops.scale(ops.add(projected, batch.side[self.own]), 0.5**0.5)
        (gate,) = yield from project(batch, h, sink.route, self.gate)
        yield from write(batch, ops.activate(embedded, gate, Activation.GELU), sink, self.output)
