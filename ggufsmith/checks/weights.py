"""Is each tensor as close to the source's as its type and effort allow? Divergence can miss one that is not."""

import re
from collections.abc import Mapping

import numpy as np

from ggufsmith.checks.check import Check
from ggufsmith.core.marks import BOUNDED, EFFORT_KEY, FOLDED
from ggufsmith.core.model import Model, Tensor, Type
from ggufsmith.core.threads import parallel_map
from ggufsmith.quant.formats.codec import SUPPORTED, decode
from ggufsmith.quant.planning.roles import is_native
from ggufsmith.quant.rounding.fold import EMBEDDING, OUTPUT_NORM, WIDEST_FOLD, Columns
from ggufsmith.quant.rounding.tolerance import UNBOUNDED, Correction, Limits, Sums, Tolerance, nominal_error, row_sums
from ggufsmith.quant.tensors import floats_of


def check_weights(file: Model, source: Model) -> Check:
    """Each expert is judged on its own, and the first tensor in running order is named."""
    ours = _with_output(file.tensors)
    theirs = _with_output(source.tensors)
    for name in sorted(ours.keys() | theirs.keys(), key=_running_order):
        if name in ours and name in theirs:
            if (ours[name].rows, ours[name].columns) != (theirs[name].rows, theirs[name].columns):
                return Check("weights", "failed", f"{name} has another shape than its source")
        elif _kind(name) not in map(_kind, (theirs if name in ours else ours).keys() - (ours.keys() & theirs.keys())):
            return Check("weights", "failed", f"{name} is in {'the file' if name in ours else 'its source'} alone")

    correction = _correction_of(file)
    if correction or file.get(FOLDED, bool, False):
        theirs = _with_output({**source.tensors, **_fold(file, source)})
    stored = (file.tensors.keys() | source.tensors.keys()) & ours.keys() & theirs.keys()
    names = sorted((name for name in stored if ours[name].type in SUPPORTED), key=_running_order)
    tasks = [(name, index) for name in names for index in range(theirs[name].matrices)]

    def judge(task: tuple[str, int]) -> str | None:
        name, index = task
        height = theirs[name].rows // theirs[name].matrices
        tensor, original = (tensors[name].select_rows(index * height, height) for tensors in (ours, theirs))
        if tensor.type == original.type and name in source.tensors and is_native(source, name):
            is_same = np.array_equal(tensor.read_all(), original.read_all())
            return None if is_same else f"{name} is unlike its source: expert {index} is not carried over bit for bit"
        fault = _vector_fault(tensor, original) if height == 1 else _matrix_fault(tensor, original, correction)
        return (
            fault
            and f"{name} is unlike its source: {(f'in expert {index}, ' if theirs[name].matrices > 1 else '')}{fault}"
        )

    failure = next(filter(None, parallel_map(judge, tasks)), None)
    return Check.of("weights", failure, f"every row of {len(names)} tensors is within what its type allows")


def _correction_of(file: Model) -> Correction | None:
    if file.get(EFFORT_KEY, str, "fast") == "fast":
        return None
    if not file.get(BOUNDED, bool, False):
        return UNBOUNDED
    return Correction.among(tensor.type for tensor in file.tensors.values() if tensor.type in SUPPORTED)


def _fold(file: Model, source: Model) -> dict[str, Tensor]:
    """The source's tensors after the fold that the file's output norm shows, if it is one that tuning could make."""
    if "output.weight" in source.tensors or OUTPUT_NORM[0] not in source.tensors or EMBEDDING not in source.tensors:
        return {}
    ours, theirs = (floats_of(model.tensors[OUTPUT_NORM[0]]).ravel() for model in (file, source))
    if np.array_equal(ours, theirs):
        return {}
    factors = np.divide(theirs, ours, out=np.ones_like(ours), where=ours != 0)
    columns = Columns(source.tensors[EMBEDDING])
    if not ((factors >= 0.9999) & (factors <= 1.001 * columns.greatest_factors(WIDEST_FOLD))).all():
        return {}
    norms = {
        name: Tensor.from_floats(floats_of(t) / factors) for name, t in source.tensors.items() if name in OUTPUT_NORM
    }
    return norms | {EMBEDDING: columns.folded(factors)}


def _vector_fault(tensor: Tensor, original: Tensor) -> str | None:
    """No effort changes a vector."""
    ours = floats_of(tensor).ravel()
    theirs = floats_of(original).ravel()
    unit = 0.0 if tensor.type == Type.F32 else 4 * nominal_error(tensor.type) * float(np.abs(theirs).max())
    if not (wrong := np.flatnonzero(~np.isclose(ours, theirs, rtol=1e-5, atol=unit + 1e-7))).size:
        return None
    return f"{len(wrong)} entries differ, such as {ours[wrong[0]]:.6g} for {theirs[wrong[0]]:.6g}"


def _matrix_fault(tensor: Tensor, original: Tensor, correction: Correction | None) -> str | None:
    def sums_of(rows: slice) -> Sums:
        return row_sums(decode(tensor.read(rows), tensor.type), decode(original.read(rows), original.type))

    sums = np.concatenate(parallel_map(sums_of, tensor.row_slices()), axis=1)
    tolerance = Tolerance.of(tensor.type, correction)
    if tolerance.is_stray(sums, tensor.columns):
        return _described("it", sums.sum(axis=1), tolerance.matrix, tensor.type)
    if (stray := np.flatnonzero(tolerance.stray_rows(sums, tensor.columns))).size:
        return _described(f"row {stray[0]}", sums[:, stray[0]], tolerance.row, tensor.type)
    return None


def _described(what: str, sums: Sums, limits: Limits, type: Type) -> str:
    with np.errstate(all="ignore"):
        error = np.sqrt(sums[1] / sums[0])
        gain = 1 + sums[2] / sums[0]
    allowed = f"{type.name} allows {limits.error:.2g}, and 1 ± {limits.gain:.2g}"
    return f"{what} has an error of {error:.2g} and a gain of {gain:.3g}, where {allowed}"


def _with_output(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A tied embedding under both of its names."""
    table = tensors.get(EMBEDDING)
    return {**({"output.weight": table} if table else {}), **tensors}


def _kind(name: str) -> str:
    """The same for tensors that llama.cpp takes either fused or apart."""
    return re.sub(r"_lerp_(fused|[wkvrg])\.", "_lerp.", re.sub(r"\.attn_[qkv]\.", ".attn_qkv.", name))


def _running_order(name: str) -> tuple[float, str]:
    layer = re.match(r"blk\.(\d+)\.", name)
    return int(layer[1]) if layer else np.inf if name.startswith(("output", "cls")) else -1, name
