"""The embedding, which must be settled before any layer can be tuned to it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from ggufsmith.core.errors import blame
from ggufsmith.core.model import Bytes, Floats, Ints, Model, Tensor, Type
from ggufsmith.core.progress import progress
from ggufsmith.quant.formats.codec import decode, recode
from ggufsmith.quant.formats.table import FORMATS
from ggufsmith.quant.rounding.fold import EMBEDDING, OUTPUT_NORM, WIDEST_FOLD, Columns
from ggufsmith.quant.rounding.hessian import Gram, whole_sizes
from ggufsmith.quant.rounding.tolerance import Correction
from ggufsmith.quant.tensors import floats_of, in_memory
from ggufsmith.runtime.architectures import can_run, gives_logits, network_for
from ggufsmith.runtime.backends.choice import HOST_BACKEND
from ggufsmith.runtime.backends.operations import Precision, Sample
from ggufsmith.runtime.evaluation.metrics import measure
from ggufsmith.runtime.passes.hessians import gram_of
from ggufsmith.runtime.passes.layers import final_states
from ggufsmith.tuning.fitting import rounded, within_tolerance

STATE_TOKENS = 4096
_TRIAL_TOKENS = 2048
_OUTLIER = 32  # times the median feature's size
_WIDENINGS = (0.1, WIDEST_FOLD)


def spread_over(chunks: Ints, tokens: int) -> Ints:
    """Evenly spaced chunks that hold about this many tokens."""
    return chunks[:: max(1, chunks.size // tokens)]


def is_tied(model: Model) -> bool:
    return can_run(model) and gives_logits(model) and "output.weight" not in model.tensors


class Embedding:
    """A tied embedding is also the output matrix, and is rounded for that role.

    llama.cpp rounds the final states to 8 bits, in blocks, and there a few huge features can drown the
    rest. Where their columns are nearly the same for every token, the features are scaled down and the
    columns' variation up. That fold leaves the logits' differences alone and is kept only if it measures better.
    """

    def __init__(self, model: Model, chunks: Ints, scale_candidates: int) -> None:
        self._model = model
        self._chunks = chunks
        self._scale_candidates = scale_candidates
        self._table = model.tensors[EMBEDDING]
        self._label = f"{model.source}: {EMBEDDING}"

    def as_type(self, type: Type) -> Model:
        """The source model with its embedding in this type. Unless there are folds to try, it is rounded when read."""
        model = self._model
        if not is_tied(model) or type not in FORMATS:
            return replace(model, tensors={**model.tensors, EMBEDDING: self._plain(self._table, type)})
        with blame(self._label, OverflowError):
            candidates = [self._with(self._tuned(type, factors), factors) for factors in self._folds]
        return candidates[self._best(candidates)]

    def plainly_folded(self, type: Type) -> Model | None:
        """The source model with its embedding folded and plainly rounded, or None if no fold pays."""
        if len(self._folds) == 1:
            return None
        candidates = [self._with(self._plain(self._folded(factors), type), factors) for factors in self._folds]
        return candidates[best] if (best := self._best(candidates)) else None

    def _best(self, candidates: list[Model]) -> int:
        if len(candidates) == 1:
            return 0
        scores = measure([self._model, *candidates], spread_over(self._chunks, _TRIAL_TOKENS))[1:]
        return int(np.argmin([score.kld or 0.0 for score in scores]))

    @cached_property
    def _states(self) -> Floats:
        network = network_for(self._model, self._chunks.shape[1])
        chunks = spread_over(self._chunks, STATE_TOKENS)
        with progress("embedding", chunks.size * len(network.layers)) as advance:
            return final_states(network, chunks, advance, Precision.ROUGH).reshape(chunks.size, -1)

    @cached_property
    def _columns(self) -> Columns:
        return Columns(self._table)

    @cached_property
    def _folds(self) -> list[Floats]:
        """What each feature might be divided by. The first is no fold at all."""
        sizes = np.sqrt((self._states**2).mean(axis=0))
        excess = sizes / max(float(np.median(sizes)), 1e-30)
        if excess.max() <= _OUTLIER:
            return [np.ones_like(sizes)]
        folds = [np.clip(excess / 4, 1, self._columns.greatest_factors(widening)) for widening in _WIDENINGS]
        worthwhile = [fold for fold in folds if excess.max() > 2 * (excess / fold).max()]
        return [np.ones_like(sizes), *worthwhile]

    def _folded(self, factors: Floats) -> Tensor:
        return self._columns.folded(factors) if (factors != 1).any() else self._table

    def _tuned(self, type: Type, factors: Floats) -> Tensor:
        table = self._folded(factors)
        states = Sample(self._states / factors, np.ones(len(self._states), np.float32))
        gram = gram_of(HOST_BACKEND.get(), [states])
        hessian = Gram(gram.device.get(gram.matrix), gram.tokens).hessian(whole_sizes([type]))  # any thread reads rows
        correction = Correction.among([type])

        def read(rows: slice) -> Bytes:
            part = decode(table.read(rows), table.type)
            tensor = rounded(hessian.ordered(part), hessian, type, self._scale_candidates)
            return within_tolerance(tensor, part, hessian.importance, correction).read_all()

        return self._lazy(type, read)

    def _plain(self, table: Tensor, type: Type) -> Tensor:
        return self._lazy(type, lambda rows: recode(table.read(rows), table.type, type))

    def _lazy(self, type: Type, read: Callable[[slice], Bytes]) -> Tensor:
        return Tensor(self._table.shape, type, blame(self._label, OverflowError)(read))

    def _with(self, table: Tensor, factors: Floats) -> Model:
        tensors = {**self._model.tensors, EMBEDDING: in_memory(table) if len(self._folds) > 1 else table}
        for name in tensors.keys() & OUTPUT_NORM:
            tensors[name] = Tensor.from_floats(floats_of(tensors[name]) / factors)
        return replace(self._model, tensors=tensors)
