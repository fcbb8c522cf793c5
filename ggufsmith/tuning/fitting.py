"""Fits and rounds the matrices that share one input."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ggufsmith.core.model import Bytes, Floats, Tensor, Type
from ggufsmith.core.threads import parallel_map, slices
from ggufsmith.quant.formats.codec import decode, encode
from ggufsmith.quant.formats.table import FORMATS
from ggufsmith.quant.rounding.algebra import algebra
from ggufsmith.quant.rounding.correction import best_step, regress
from ggufsmith.quant.rounding.gptq import gptq
from ggufsmith.quant.rounding.hessian import Hessian
from ggufsmith.quant.rounding.tolerance import Correction, Sums, Tolerance, guided, row_sums
from ggufsmith.runtime.backends.choice import host_product
from ggufsmith.runtime.passes.hessians import HessianSums


class Trial(NamedTuple):
    """Tokens that are not in the sums."""

    inputs: Floats
    errors: Floats


def fit(
    weights: Mapping[str, Floats],
    types: Mapping[str, Type],
    statistics: HessianSums,
    trial: Trial | None,
    to_outputs: bool,
    scale_candidates: int,
    output_hessians: Mapping[str, Sequence[Hessian]],
    correction: Correction,
) -> dict[str, Tensor]:
    """The targets in `statistics` are the errors of the outputs if `to_outputs`, and else those of the inputs."""
    hessian = statistics.hessian((types[name] for name in weights), trial.inputs if trial else None)
    errors = statistics.crosses
    # With fewer tokens than columns, as a rare expert has, any error could be fitted and none predicted.
    well_seen = statistics.tokens >= errors.shape[2]
    move = regress(errors, hessian) if well_seen else np.zeros_like(errors[0])
    if trial and well_seen:
        predicted = host_product(Tensor.from_floats(move), exact=False)(trial.inputs.take(hessian.order, axis=1))
        move *= best_step(predicted, trial.errors)

    def fit_one(name: str) -> Tensor:
        corrected = move if to_outputs else _product(weights[name], move)
        correction.bound(corrected, weights[name])
        corrected += weights[name].take(hessian.order, axis=1)
        tensor = rounded(corrected, hessian, types[name], scale_candidates, output_hessians[name] if well_seen else ())
        return within_tolerance(tensor, weights[name], statistics.importance, correction)

    return dict(zip(weights, parallel_map(fit_one, weights), strict=True))


def rounded(
    ordered: Floats, hessian: Hessian, type: Type, scale_candidates: int, output_hessians: Sequence[Hessian] = ()
) -> Tensor:
    """`ordered` has its columns in the Hessian's act-order, and is overwritten."""
    if type in FORMATS:
        return Tensor.from_bytes(ordered.shape, type, gptq(ordered, hessian, type, scale_candidates, output_hessians))
    return Tensor.from_bytes(ordered.shape, type, encode(ordered.take(np.argsort(hessian.order), axis=1), type))


def within_tolerance(tensor: Tensor, source: Floats, importance: Floats, correction: Correction) -> Tensor:
    """Rows that tuning took too far from the source are rounded plainly, or all of them if that is not enough."""
    data = tensor.read_all()
    type = tensor.type
    tolerance = Tolerance.of(tensor.type, correction)

    def sums_of(rows: slice) -> Sums:
        return row_sums(decode(data[rows], type), source[rows])

    def plainly(values: Floats) -> Bytes:
        return guided(np.ascontiguousarray(values).view(np.uint8), Type.F32, type, importance)

    sums = np.concatenate(parallel_map(sums_of, tensor.row_slices()), axis=1)
    if (stray := tolerance.stray_rows(sums, tensor.columns)).any():
        data[stray] = plainly(source[stray])
        sums[:, stray] = row_sums(decode(data[stray], type), source[stray])
    if tolerance.is_stray(sums, tensor.columns):
        data = plainly(source)
    return Tensor.from_bytes(tensor.shape, type, data)


def _product(a: Floats, b: Floats) -> Floats:
    out = np.empty((len(a), b.shape[1]), np.float32)
    device = algebra()
    held = device.put(b)
    parallel_map(lambda rows: np.copyto(out[rows], device.get(device.put(a[rows]) @ held)), slices(len(a), 256))
    return out
