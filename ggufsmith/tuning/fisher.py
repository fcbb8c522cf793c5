"""Fisher statistics: which tokens matter to a matrix, and how its rows' errors add up."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ggufsmith.core.model import Floats, Ints
from ggufsmith.core.staging import sync
from ggufsmith.core.threads import parallel_map, slices
from ggufsmith.quant.rounding.hessian import Hessian, factor
from ggufsmith.runtime.passes.gradients import Trace
from ggufsmith.runtime.passes.hessians import Sample, hessian_sums, tempering

_BAND = 512  # rows that take up one another's errors: whole attention heads
_LONGEST_GRADIENT = 4  # times the median token's
_TOKENS_PER_DRAW = 12  # gradients are heavy-tailed, so this many say as much as one input would
_WEIGHT_POWER = 0.3  # the power of its squared gradient that scales a token; 0.5 would be exact, but for the noise
_HEAVIEST_TOKEN = 1000  # times the median token's squared gradient


@dataclass(frozen=True)
class Fisher:
    """Sums over the calibration text, kept on disk since they grow with the whole model."""

    folder: Path
    tokens: int

    def clear(self) -> None:
        for path in self.folder.glob(".fisher.*"):
            path.unlink()

    def settle(self) -> None:
        for path in self.folder.glob(".fisher.*"):
            sync(path)

    def observe(self, traces: list[Trace], places: Ints) -> None:
        """`places` says where in the text each token of this pass is."""
        if not traces[0].gradients:
            return
        names = traces[0].site.names
        squares = np.zeros(self.tokens, np.float32)
        for trace in traces:
            squares[places[trace.places]] += np.sum(trace.tokens, axis=0)
        self._add("tokens", names[0], squares)
        for index, linear in enumerate(traces[0].site.linears):
            # A neuron's gate leaves its gradient uncorrelated, and no two heads' rows mean the same.
            if linear.role in ("mixer", "down") and linear.stacked_by != "head":
                self._add("rows", linear.name, _banded_gram([trace.gradients[index] for trace in traces]))

    def token_weights(self, name: str) -> Floats:
        """For each token of the text, its weight at the site whose first matrix this is."""
        if (squares := self._read("tokens", name)) is None or not squares.any():
            return np.ones(self.tokens, np.float32)
        token_weights: Floats = np.minimum(squares / np.median(squares[squares > 0]), _HEAVIEST_TOKEN) ** _WEIGHT_POWER
        return token_weights

    def output_hessians(self, name: str) -> list[Hessian]:
        """What errors in a matrix's outputs cost, for each band of its rows. Experts share them."""
        if (gram := self._read("rows", name)) is None:
            return []
        blocks = [gram[band, : band.stop - band.start] for band in slices(len(gram), _BAND)]
        return parallel_map(lambda block: factor(block, self.tokens / _TOKENS_PER_DRAW, ()), blocks)

    def _path(self, kind: str, name: str) -> Path:
        return self.folder / f".fisher.{kind}.{name}.npy"

    def _read(self, kind: str, name: str) -> Floats | None:
        return np.load(path) if (path := self._path(kind, name)).exists() else None

    def _add(self, kind: str, name: str, sums: Floats) -> None:
        earlier = self._read(kind, name)
        np.save(self._path(kind, name), sums if earlier is None else sums + earlier)


def _banded_gram(gradients: list[Floats]) -> Floats:
    """The blocks on the Gram matrix's diagonal, one above another."""
    rows = gradients[0].shape[1]
    gains = [tempering(g, _LONGEST_GRADIENT) for g in gradients]
    gram = np.zeros((rows, min(rows, _BAND)), np.float32)
    for band in slices(rows, _BAND):
        samples = [Sample(np.ascontiguousarray(g[:, band]), gain) for g, gain in zip(gradients, gains, strict=True)]
        gram[band, : band.stop - band.start] = hessian_sums(samples).grams.sum(axis=0)
    return gram
