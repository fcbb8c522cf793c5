"""What the source shows at a site, and the correction that each of its quantized forms draws from that."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ggufsmith.core.model import Floats, Ints, Type, row_bytes
from ggufsmith.core.threads import slices
from ggufsmith.quant.formats.table import SPAN
from ggufsmith.quant.rounding.algebra import Held
from ggufsmith.quant.rounding.correction import best_step, regress
from ggufsmith.quant.rounding.hessian import Gram, Hessian
from ggufsmith.runtime.backends.operations import Array, Backend, Precision, Product, Sample
from ggufsmith.runtime.modules.batch import Batch
from ggufsmith.runtime.modules.linear import Site
from ggufsmith.runtime.passes.hessians import crosses_of, gram_of, tempered, tempering
from ggufsmith.tuning.fitting import Move

_LONGEST_ERROR = 4  # times the median token's
_FEWEST_TRIED = 64  # tokens


def is_fine(type: Type) -> bool:
    """Whether it has four bits or more for each weight."""
    return 8 * row_bytes(type, SPAN) >= 4 * SPAN


class Uses(NamedTuple):
    """Of each token of a batch: 1 or 0."""

    is_fitted: Floats
    is_tried: Floats

    def at(self, site: Site) -> "Uses":
        return Uses(*(flags[site.route.rows] for flags in self))


@dataclass(frozen=True)
class Residual:
    """By batch: the residual streams of the source and of one quantized form, before a site adds to them."""

    source: Sequence[Batch]
    own: Sequence[Batch]
    outputs: Sequence[Array]  # the source's, at that site
    shares: Sequence[Floats]  # of each token's error, that falls to this branch of a wave

    def shortfall(self, index: int, wanted: Site, site: Site, output_errors: Array) -> Array:
        """What the unchanged matrix would leave between the streams, over the gains that its outputs get."""
        ops = self.own[index].ops
        rows = site.route.rows
        gains = site.route.gains.clip(1e-6)
        every = np.arange(len(rows))
        gap = ops.take_rows(self.source[index].x, rows)
        gap -= ops.take_rows(self.own[index].x, rows)
        ops.add_rows(output_errors, gap, ops.put(self.shares[index][rows]) / gains, every)
        return ops.add_rows(output_errors, self.outputs[index], (wanted.route.gains - site.route.gains) / gains, every)


class Lesson:
    """Each list has an item for each batch."""

    def __init__(self, ops: Backend, sites: list[Site], uses: Sequence[Uses]) -> None:
        self.sites = sites
        self._ops = ops
        self._uses = [own.at(site) for own, site in zip(uses, sites, strict=True)]
        self._matrix = sites[0].linears[0].weight.matrix(sites[0].index)
        self._is_wide = len(sites[0].linears) == 1 and sites[0].linears[0].is_wide
        self._original: Product | None = None
        self._statistics: tuple[Gram, list[Held]] | None = None
        self._hessians: dict[frozenset[int], Hessian] = {}

    def study(
        self, sites: list[Site], sizes: frozenset[int], shares: bool, residual: Residual | None
    ) -> tuple[Hessian, Move | None]:
        """For a quantized form that is at these sites. `sizes` are the runs of columns that its types keep whole.

        Most of the cost is in the Hessians of wide inputs. Their damping hides the errors of a form
        whose types are all fine, which therefore `shares` the source's.
        """
        inputs = self._samples(sites)
        unseen = _tried(self._ops, inputs, self._uses)
        if shares and self._is_wide and sites[0].linears[0].role == "down":
            hessian = self._shared(sizes)
        else:
            hessian = gram_of(self._ops, _fitted(inputs, self._uses)).hessian(sizes, unseen)
        if not hessian.is_well_seen:
            return hessian, None
        if self._original is None and (residual or self._is_wide):  # it multiplies only errors
            self._original = self._ops.pack(self._matrix, Precision.ROUGH)
        original = self._original

        def errors_of(index: int) -> Sample:
            errors = self.sites[index].inputs - sites[index].inputs
            errors = original(errors) if original else errors
            gains = None
            if residual:
                errors = residual.shortfall(index, self.sites[index], sites[index], errors)
                gains = self._ops.get(sites[index].route.gains)
            return Sample(errors, inputs[index].gains * tempering(self._ops, errors, _LONGEST_ERROR, gains))

        errors = self._ops.each(errors_of, range(len(sites)))
        move = regress(crosses_of(self._ops, _fitted(errors, self._uses), _fitted(inputs, self._uses)), hessian)
        step = best_step(move, hessian, zip(unseen, _tried(self._ops, errors, self._uses), strict=True))
        return hessian, Move(move, step, is_of_inputs=original is None)

    def _samples(self, sites: list[Site]) -> list[Sample]:
        return self._ops.each(lambda site: tempered(self._ops, site.inputs, site.route.gains), sites)

    def _shared(self, sizes: frozenset[int]) -> Hessian:
        if self._statistics is None:
            inputs = self._samples(self.sites)
            self._statistics = gram_of(self._ops, _fitted(inputs, self._uses)), _tried(self._ops, inputs, self._uses)
        if sizes not in self._hessians:
            gram, unseen = self._statistics
            self._hessians[sizes] = gram.hessian(sizes, unseen)
        return self._hessians[sizes]


def _fitted(samples: Sequence[Sample], uses: Sequence[Uses]) -> list[Sample]:
    weighted = [Sample(values, gains * own.is_fitted) for (values, gains), own in zip(samples, uses, strict=True)]
    return [sample for sample, own in zip(weighted, uses, strict=True) if own.is_fitted.any()] or weighted


def _tried(ops: Backend, samples: Sequence[Sample], uses: Sequence[Uses]) -> list[Held]:
    """The tokens that settings are tried on, times their gains, if they are enough to judge by."""
    places = [np.flatnonzero(own.is_tried) for own in uses]
    if sum(map(len, places)) < _FEWEST_TRIED:
        return []

    def taken(task: tuple[Sample, Ints]) -> Held:
        sample, rows = task
        return ops.algebra.put(ops.take_rows(sample.values, rows) * ops.put(sample.gains[rows, None]))

    pairs = zip(samples, places, strict=True)
    return ops.each(
        taken, [(sample, rows[part]) for sample, rows in pairs for part in slices(len(rows), ops.algebra.tile)]
    )
