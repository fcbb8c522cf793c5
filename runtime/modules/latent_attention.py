"""Multi-head latent attention, with the matrices of keys and values absorbed into the heads, as llama.cpp runs it."""

from dataclasses import dataclass
from itertools import chain

from ggufsmith.runtime.backends.operations import Array, Heads
from ggufsmith.runtime.modules.batch import Batch, Route, Sink
from ggufsmith.runtime.modules.layer import Body
from ggufsmith.runtime.modules.linear import Linear, Steps, project, write
from ggufsmith.runtime.modules.module import Footprint
from ggufsmith.runtime.modules.norm import Norm
from ggufsmith.runtime.modules.rope import Rope


@dataclass(frozen=True)
class LatentAttention(Body):
    """Every head attends to one latent vector for each position, which is both its key and its value."""

    name: str
    query: Linear  # or its latent form, if there is a `query_up`
    latent: Linear  # followed by the part of the key that rope turns
    query_norm: Norm | None
    query_up: Linear | None
    latent_norm: Norm
    key_up: Linear  # by head: from a query to the latent space
    value_up: Linear  # by head: from the latent space to a value
    output: Linear
    rope: Rope
    how: Heads

    @property
    def footprint(self) -> Footprint:
        return Footprint(self.how.size, repeated=self.how.value_size)

    def add(self, batch: Batch, h: Array, sink: Sink) -> Steps[None]:
        ops = batch.ops
        heads = self.key_up.weight.matrices
        angles = batch.angles(self.rope)
        q, latent = yield from project(batch, h, sink.route, self.query, self.latent)
        if self.query_norm and self.query_up:
            (q,) = yield from project(batch, self.query_norm(batch, q), sink.route, self.query_up)
        q, turned_q = ops.split(q, [self.key_up.weight.columns, self.rope.head_size], heads)
        latent, turned_k = ops.split(latent, [self.how.value_size, self.rope.head_size])
        latent = self.latent_norm(batch, latent)
        absorbed = yield from _by_head(batch, q, sink.route, self.key_up)
        turned = ops.split(ops.rotate(turned_q, angles), [self.rope.head_size] * heads)
        q = ops.join(*chain.from_iterable(zip(absorbed, turned, strict=True)))
        del absorbed, turned, turned_q
        k = ops.join(latent, ops.rotate(turned_k, angles))
        q = ops.attend(q, k, latent, None, self.how, batch.sequences, self.name)
        q = ops.join(*(yield from _by_head(batch, q, sink.route, self.value_up)))
        yield from write(batch, q, sink, self.output)


def _by_head(batch: Batch, x: Array, route: Route, linear: Linear) -> Steps[list[Array]]:
    results = []
    for head, part in enumerate(batch.ops.split(x, [linear.weight.columns] * linear.weight.matrices)):
        results += yield from project(batch, part, route.through(head), linear)
    return results
