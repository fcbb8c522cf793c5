"""A layer's matrices, packed for a back end as they are needed."""

from collections.abc import Iterable
from itertools import islice

import numpy as np

from ggufsmith.core.model import Tensor
from ggufsmith.quant.tensors import floats_of
from ggufsmith.runtime.backends.cpu.moments import by_feature
from ggufsmith.runtime.backends.operations import Array, Backend, Precision, Product, Sample
from ggufsmith.runtime.modules.linear import Linear, Site

HELD_WEIGHTS = 1 << 30  # at most
_BYTES_FREE_FOR_EACH = 10

_Key = tuple[str, int, bool]


def held_weights(ops: Backend) -> int:
    """How many are packed at once, unless one site has more. No result depends on it."""
    return min(HELD_WEIGHTS, ops.free_memory() // _BYTES_FREE_FOR_EACH)


class Weights:
    """Holds a run of the matrices, in their order of use, from the first on.

    Unless they are shared between batches, it holds none: each is packed for its one product, while that is in cache.
    """

    def __init__(
        self, matrices: Iterable[tuple[Linear, int]], ops: Backend, precision: Precision, is_shared: bool = True
    ) -> None:
        self._linears = {_key(linear, index): linear for linear, index in matrices}
        self.ops = ops
        self._precision = precision
        self._held: dict[_Key, Product] = {}
        self._is_shared = is_shared
        if is_shared:
            self.fetch(None)

    def holds(self, site: Site) -> bool:
        return not self._is_shared or all(key in self._held for key in _keys(site))

    def products(self, site: Site) -> list[Array]:
        return [(self._held.get(key) or self._packed(key))(site.inputs) for key in _keys(site)]

    def fetch(self, site: Site | None) -> None:
        """Holds this site's matrices instead, and as many of those that follow as fit, with no expert cut in two."""
        self._held = {}
        wanted = dict.fromkeys(_keys(site) if site else ())
        room = held_weights(self.ops)
        index = site.index if site else 0
        for key in islice(self._linears, min(map(list(self._linears).index, wanted), default=0), None):
            linear = self._linears[key]
            room -= linear.weight.size // linear.weight.matrices
            if room < 0 and not (linear.stacked_by == "expert" and key[1] == index):
                break
            wanted[key] = None
            index = key[1]
        self._held = dict(zip(wanted, self.ops.each(self._packed, wanted), strict=True))

    def _packed(self, key: _Key) -> Product:
        matrix = self._linears[key].weight.matrix(key[1])
        return self.ops.pack(transposed(matrix) if key[2] else matrix, self._precision)


def transposed(tensor: Tensor) -> Tensor:
    return Tensor.from_floats(by_feature([Sample(floats_of(tensor), np.ones(tensor.rows, np.float32))]))


def _key(linear: Linear, index: int) -> _Key:
    return linear.name, index, linear.is_transposed


def _keys(site: Site) -> list[_Key]:
    return [] if site.is_shown_only else [_key(linear, site.index) for linear in site.linears]
