"""Sums of outer products over tokens, on the 8-bit matrix kernel."""

from collections.abc import Sequence

import numpy as np

from ggufsmith.core.model import Floats, Tensor
from ggufsmith.core.threads import parallel_map, slices
from ggufsmith.runtime.backends.cpu.arrays import transpose_into
from ggufsmith.runtime.backends.cpu.matrix import TOKEN_BLOCK, pack
from ggufsmith.runtime.backends.operations import Precision, Sample, token_count, tokens_of

_TOKENS = 2048 - 16  # summed in one product. Rows a power of two apart would share cache sets.
_TRANSPOSED_TOKENS = 256  # in one task
_COLUMNS = 1536  # in one task


def moments(left: Sequence[Sample] | None, right: Sequence[Sample]) -> Floats:
    rows = (left or right)[0].values.shape[1]
    columns = right[0].values.shape[1]
    sums = np.zeros((rows, columns), np.float32)
    bands = slices(rows, TOKEN_BLOCK)[::-1]
    tiles = [(band, part) for band in bands for part in slices(columns if left else band.stop, _COLUMNS)]

    def add(tokens: slice) -> None:
        features = by_feature(tokens_of(right, tokens))
        others = by_feature(tokens_of(left, tokens)) if left else features
        packed = pack(Tensor.from_floats(features), Precision.ROUGH)
        parallel_map(lambda tile: packed.add_product(others[tile[0]], sums[tile[0]], tile[1]), tiles)

    def mirror(band: slice) -> None:
        sums[band, band.stop :] = sums[band.stop :, band].T

    for tokens in slices(token_count(right), _TOKENS):
        add(tokens)
    if not left:
        parallel_map(mirror, bands)
    return sums


def by_feature(samples: Sequence[Sample]) -> Floats:
    """(features, tokens), times the gains."""
    out = np.empty((samples[0].values.shape[1], token_count(samples)), np.float32)

    def fill(tokens: slice) -> None:
        first = tokens.start
        for values, gains in tokens_of(samples, tokens):
            transpose_into(out, first, values, gains)
            first += len(gains)

    parallel_map(fill, slices(out.shape[1], _TRANSPOSED_TOKENS))
    return out
