"""The embedding, which must be settled before any layer can be tuned to it."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from ggufsmith.core.errors import blame
from ggufsmith.core.model import Bytes, Floats, Ints, Model, Tensor, Type
from ggufsmith.core.progress import progress
from ggufsmith.core.threads import parallel_map
from ggufsmith.quant.codec import decode, recode
from ggufsmith.quant.formats import FORMATS
from ggufsmith.quant.tensors import floats_of, in_memory
from ggufsmith.runtime.architecture import architecture_of
from ggufsmith.runtime.forward import final_states, network_for
from ggufsmith.runtime.metrics import measure
from ggufsmith.runtime.moments import Sample, moments_of
from ggufsmith.tuning.fitting import rounded

NAME = "token_embd.weight"
_STATE_TOKENS, _TRIAL_TOKENS = 4096, 2048
_OUTLIER = 32  # times the median feature's size
_FOLD_LIMITS = (0.1, 0.3)  # how far a fold may widen a column, in spreads of a typical one


def spread_over(chunks: Ints, tokens: int) -> Ints:
    """Evenly spaced chunks that hold about this many tokens."""
    return chunks[:: max(1, chunks.size // tokens)]


class Embedding:
    """A tied embedding is also the output matrix, and is rounded for that role.

    llama.cpp rounds the final states to 8 bits, in blocks, and there a few huge features can drown the
    rest. Where their columns are nearly the same for every token, the features are scaled down and the
    columns' variation up. That fold leaves the logits' differences alone and is kept only if it measures better.
    """

    def __init__(self, model: Model, chunks: Ints, fineness: int) -> None:
        self._model, self._chunks, self._fineness = model, chunks, fineness
        self._table = model.tensors[NAME]

    def as_type(self, type: Type) -> Model:
        """The source model with its embedding in this type."""
        model, table = self._model, self._table
        with blame(f"{model.source}: {NAME}", OverflowError):
            if "output.weight" in model.tensors or architecture_of(model).kind == "encoder" or type not in FORMATS:
                plain = Tensor(table.shape, type, lambda rows: recode(table.read(rows), table.type, type))
                return replace(model, tensors={**model.tensors, NAME: in_memory(plain)})
            candidates = [self._folded(type, factors) for factors in self._folds]
        if len(candidates) == 1:
            return candidates[0]
        scores = measure([model, *candidates], spread_over(self._chunks, _TRIAL_TOKENS))[1:]
        return candidates[int(np.argmin([score.kld or 0.0 for score in scores]))]

    @cached_property
    def _states(self) -> Floats:
        network, chunks = network_for(self._model, self._chunks.shape[1]), spread_over(self._chunks, _STATE_TOKENS)
        with progress("embedding", chunks.size * network.hp.n_layer) as advance:
            return final_states(network, chunks, advance, exact=False).reshape(chunks.size, -1)

    @cached_property
    def _columns(self) -> tuple[Floats, Floats]:
        """Each column's mean and standard deviation."""

        def sums(rows: slice) -> Floats:
            part = decode(self._table.read(rows), self._table.type)
            return np.stack([part.sum(axis=0, dtype=float), np.einsum("ij,ij->j", part, part, dtype=float)])

        mean, square = np.sum(parallel_map(sums, self._table.row_slices()), axis=0) / self._table.rows
        return mean.astype(np.float32), np.sqrt(np.maximum(square - mean**2, 1e-30)).astype(np.float32)

    @cached_property
    def _folds(self) -> list[Floats]:
        """What each feature might be divided by. The first is no fold at all."""
        sizes, (_, spreads) = np.sqrt((self._states**2).mean(axis=0)), self._columns
        excess = sizes / max(float(np.median(sizes)), 1e-30)
        folds = [np.clip(excess / 4, 1, 1 + limit * np.median(spreads) / spreads) for limit in _FOLD_LIMITS]
        worthwhile = [fold for fold in folds if excess.max() > max(_OUTLIER, 2 * (excess / fold).max())]
        return [np.ones_like(sizes), *worthwhile]

    def _folded(self, type: Type, factors: Floats) -> Model:
        table, (mean, _), tensors = self._table, self._columns, dict(self._model.tensors)
        metric = moments_of([Sample(self._states / factors, np.ones(len(self._states), np.float32))]).metric([type])

        def read(rows: slice) -> Bytes:
            part = decode(table.read(rows), table.type)
            part = part + (factors - 1) * (part - mean)
            return rounded(part.take(metric.order, axis=1), metric, type, self._fineness).read_all()

        tensors[NAME] = in_memory(Tensor(table.shape, type, read))
        for name in {"output_norm.weight", "output_norm.bias"} & tensors.keys():
            tensors[name] = Tensor.from_floats(floats_of(tensors[name]) / factors)
        return replace(self._model, tensors=tensors)
