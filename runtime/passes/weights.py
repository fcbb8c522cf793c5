"""A layer's matrices, packed for a back end as they are needed."""

from collections.abc import Iterable
from itertools import islice

import numpy as np

from ggufsmith.core.model import Tensor
from ggufsmith.core.threads import parallel_map
from ggufsmith.quant.tensors import floats_of
from ggufsmith.runtime.backends.cpu.arrays import transpose_into
from ggufsmith.runtime.backends.operations import Array, Backend, Product
from ggufsmith.runtime.modules.linear import Linear, Site

HELD_WEIGHTS = 1 << 30  # at once, unless one site has more

_Key = tuple[str, int, bool]


class Weights:
    """Holds a run of the matrices, in their order of use, from the first on.

    Unless they are shared between batches, it holds none: each is packed for its one product, while that is in cache.
    """

    def __init__(
        self, matrices: Iterable[tuple[Linear, int]], ops: Backend, exact: bool, is_shared: bool = True
    ) -> None:
        self._linears = {_key(linear, index): linear for linear, index in matrices}
        self._ops = ops
        self._exact = exact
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
        room = HELD_WEIGHTS
        index = site.index if site else 0
        for key in islice(self._linears, min(map(list(self._linears).index, wanted), default=0), None):
            linear = self._linears[key]
            room -= linear.weight.size // linear.weight.matrices
            if room < 0 and not (linear.stacked_by == "expert" and key[1] == index):
                break
            wanted[key] = None
            index = key[1]
        self._held = dict(zip(wanted, parallel_map(self._packed, wanted), strict=True))

    def _packed(self, key: _Key) -> Product:
        matrix = self._linears[key].weight.matrix(key[1])
        return self._ops.pack(transposed(matrix) if key[2] else matrix, self._exact)


def transposed(tensor: Tensor) -> Tensor:
    out = np.empty((tensor.columns, tensor.rows), np.float32)
    transpose_into(out, 0, floats_of(tensor), np.ones(tensor.rows, np.float32))
    return Tensor.from_floats(out)


def _key(linear: Linear, index: int) -> _Key:
    return linear.name, index, linear.is_transposed


def _keys(site: Site) -> list[_Key]:
    return [] if site.is_shown_only else [_key(linear, site.index) for linear in site.linears]
