"""Fisher statistics: how the errors of a matrix's rows add up."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ggufsmith.core.model import Floats
from ggufsmith.core.staging import sync
from ggufsmith.core.threads import parallel_map, slices
from ggufsmith.quant.rounding.hessian import Gram, Hessian
from ggufsmith.runtime.backends.choice import HOST_BACKEND
from ggufsmith.runtime.backends.operations import Sample
from ggufsmith.runtime.passes.gradients import Trace
from ggufsmith.runtime.passes.hessians import tempering

BAND = 512  # rows that take up one another's errors: whole attention heads
_LONGEST_GRADIENT = 4  # times the median token's
_TOKENS_PER_DRAW = 12  # gradients are heavy-tailed, so this many say as much as one input would


@dataclass(frozen=True)
class Fisher:
    """Sums over so many tokens, kept on disk since they grow with the whole model."""

    folder: Path
    tokens: int

    def clear(self) -> None:
        for path in self.folder.glob(".fisher.*"):
            path.unlink()

    def settle(self) -> None:
        for path in self.folder.glob(".fisher.*"):
            sync(path)

    def observe(self, traces: list[Trace]) -> None:
        if not traces[0].gradients:
            return
        for index, linear in enumerate(traces[0].site.linears):
            # A neuron's gate leaves its gradient uncorrelated, and no two heads' rows mean the same.
            if linear.role in ("mixer", "down") and linear.stacked_by != "head":
                self._add(linear.name, _banded_gram([trace.gradients[index] for trace in traces]))

    def output_hessians(self, name: str) -> list[Hessian]:
        """What errors in a matrix's outputs cost, for each band of its rows. Experts share them."""
        if (gram := self._read(name)) is None:
            return []
        blocks = [gram[band, : band.stop - band.start] for band in slices(len(gram), BAND)]
        return parallel_map(lambda block: Gram(block, self.tokens / _TOKENS_PER_DRAW).hessian(()), blocks)

    def _path(self, name: str) -> Path:
        return self.folder / f".fisher.{name}.npy"

    def _read(self, name: str) -> Floats | None:
        return np.load(path) if (path := self._path(name)).exists() else None

    def _add(self, name: str, sums: Floats) -> None:
        earlier = self._read(name)
        np.save(self._path(name), sums if earlier is None else sums + earlier)


def _banded_gram(gradients: list[Floats]) -> Floats:
    """The blocks on the Gram matrix's diagonal, one above another."""
    ops = HOST_BACKEND.get()
    rows = gradients[0].shape[1]
    gains = parallel_map(lambda g: tempering(ops, g, _LONGEST_GRADIENT), gradients)
    gram = np.zeros((rows, min(rows, BAND)), np.float32)

    def fill(band: slice) -> None:
        samples = [Sample(np.ascontiguousarray(g[:, band]), gain) for g, gain in zip(gradients, gains, strict=True)]
        gram[band, : band.stop - band.start] = ops.algebra.get(ops.moments(None, samples))

    ops.each(fill, slices(rows, BAND))
    return gram
