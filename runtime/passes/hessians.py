"""The Hessian of a matrix's output error, which is the Gram matrix of its inputs, on the integer matrix kernel."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ggufsmith.core.model import Floats, Tensor, Type
from ggufsmith.core.threads import parallel_map, slices
from ggufsmith.quant.formats.table import FORMATS
from ggufsmith.quant.rounding.hessian import Hessian, factor, validated
from ggufsmith.runtime.backends.choice import host_product
from ggufsmith.runtime.backends.cpu.arrays import transpose_into
from ggufsmith.runtime.backends.cpu.matrix import TOKEN_BLOCK

_TOKENS = 2048  # summed in one product
_LONGEST_INPUT = 16  # times the median token's
_NEGLIGIBLE = 1e-4


@dataclass(frozen=True)
class Sample:
    """Some tokens: their inputs and how much each counts, and what the inputs should be mapped to."""

    inputs: Floats  # (tokens, columns)
    gains: Floats  # (tokens,), applied to both sides
    targets: Callable[[], Floats] | None = None  # (tokens, rows), made only when they are needed

    @staticmethod
    def tempered(inputs: Floats, gains: Floats, targets: Callable[[], Floats] | None = None) -> "Sample":
        return Sample(inputs, gains * tempering(inputs, _LONGEST_INPUT), targets)


def typical(sizes: Floats) -> float:
    """The median, less those that are next to nothing: a token whose embedding was never trained stays so."""
    if not len(sizes):
        return 0.0
    return float(np.median(sizes[sizes >= _NEGLIGIBLE * np.percentile(sizes, 90)])) if np.isfinite(sizes).all() else 0.0


def tempering(rows: Floats, most: float) -> Floats:
    """For each row, the factor that holds its length to `most` times a typical row's.

    An attention sink's activations can be thousands of times a normal token's, and so are its errors.
    Least squares would ruin a matrix for every other token to chase them.
    """
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    limit = most * typical(lengths)
    factors: Floats = np.divide(limit, lengths, out=np.ones_like(lengths), where=lengths > (limit or np.inf))
    return factors


@dataclass(frozen=True)
class HessianSums:
    """Sums over each half of the samples."""

    grams: Floats  # (2, columns, columns): inputs times inputs
    crosses: Floats  # (2, rows, columns): targets times inputs
    tokens: float  # how many equally weighted tokens would say as much

    @property
    def importance(self) -> Floats:
        energy: Floats = self.grams[0].diagonal() + self.grams[1].diagonal()
        return energy

    def hessian(self, types: Iterable[Type], unseen: Floats | None = None) -> Hessian:
        """One that serves to round to any of these types. Inputs that are not in the sums choose its damping."""
        sizes = {size for type in types if (format := FORMATS.get(type)) for size in format.whole_sizes}
        gram = self.grams[0] + self.grams[1]
        return factor(gram, self.tokens, sizes) if unseen is None else validated(gram, self.tokens, sizes, unseen)


def hessian_sums(samples: Sequence[Sample], rows: int = 0) -> HessianSums:
    columns = samples[0].inputs.shape[1]
    sums = np.zeros((2, columns + rows, columns), np.float32)

    def sum_half(half: int) -> None:
        group: list[Sample] = []
        for sample in samples[half * len(samples) // 2 : (half + 1) * len(samples) // 2]:
            group.append(sample)
            if sum(len(s.inputs) for s in group) >= _TOKENS:
                _accumulate(group, sums[half])
                group = []
        _accumulate(group, sums[half])
        gram = sums[half, :columns]
        for band in slices(columns, TOKEN_BLOCK):
            gram[: band.start, band] = gram[band, : band.start].T

    parallel_map(sum_half, range(2))
    weights = np.concatenate([sample.gains for sample in samples]).astype(float) ** 2
    return HessianSums(sums[:, :columns], sums[:, columns:], weights.sum() ** 2 / max((weights**2).sum(), 1e-300))


def _accumulate(samples: list[Sample], sums: Floats) -> None:
    """Adds the Gram matrix's lower triangle, in bands, and the cross moments under it."""
    columns = sums.shape[1]
    starts = np.cumsum([0, *(len(sample.inputs) for sample in samples)])
    if not starts[-1]:
        return
    features = np.empty((len(sums), starts[-1] | 16), np.float32)  # rows a power of two apart would share cache sets
    features[:, starts[-1] :] = 0

    def fill(index: int) -> None:
        sample = samples[index]
        transpose_into(features[:columns], starts[index], sample.inputs, sample.gains)
        if sample.targets:
            transpose_into(features[columns:], starts[index], sample.targets(), sample.gains)

    parallel_map(fill, range(len(samples)))
    inputs = host_product(Tensor.from_floats(features[:columns]), exact=False)
    parallel_map(
        lambda band: inputs.add_product(features[band], sums[band], min(band.stop, columns)),
        slices(len(sums), TOKEN_BLOCK)[::-1],
    )
