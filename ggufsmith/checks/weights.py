"""Is each tensor a rounding of the source's? Divergence alone can miss one that is out of place."""

import re

import numpy as np
from numpy.typing import NDArray

from ggufsmith.checks.check import Check
from ggufsmith.core.model import Model, Tensor
from ggufsmith.core.threads import parallel_map
from ggufsmith.quant.codec import SUPPORTED, decode
from ggufsmith.quant.tensors import floats_of

# The least similarity between a matrix and its source: how much of the source it holds, or the source's norm over
# its own if that is less. Two-bit rounding gives about 0.9, a doubled matrix 0.5 and misplaced rows 0. Error feedback
# at under two bits adds much noise, and gives 0.75. For vectors, it is the share of entries that equal the source's.
MIN_SIMILARITY = 0.6


def check_weights(file: Model, source: Model) -> Check:
    """Each expert is judged on its own, and the first tensor in running order is named."""
    ours, theirs = _with_output(file), _with_output(source)
    for name in sorted(ours.keys() | theirs.keys(), key=_running_order):
        if name in ours and name in theirs:
            if (ours[name].rows, ours[name].columns) != (theirs[name].rows, theirs[name].columns):
                return Check("weights", "failed", f"{name} has another shape than its source")
        elif _kind(name) not in map(_kind, (theirs if name in ours else ours).keys() - (ours.keys() & theirs.keys())):
            return Check("weights", "failed", f"{name} is in {'the file' if name in ours else 'its source'} alone")

    stored = (file.tensors.keys() | source.tensors.keys()) & ours.keys() & theirs.keys()
    names = sorted((name for name in stored if ours[name].type in SUPPORTED), key=_running_order)
    tasks = [(name, index) for name in names for index in range(theirs[name].matrices)]

    def judge(task: tuple[str, int]) -> float:
        name, index = task
        height = theirs[name].rows // theirs[name].matrices
        return _similarity(*(tensors[name].select_rows(index * height, height) for tensors in (ours, theirs)))

    scores = parallel_map(judge, tasks)
    for (name, _), score in zip(tasks, scores, strict=True):
        if not score >= MIN_SIMILARITY:
            return Check(
                "weights", "failed", f"{name} is unlike its source: similarity {score:.2f}, below {MIN_SIMILARITY}"
            )
    return Check("weights", "passed", f"{len(names)} tensors compared; least similarity {min(scores, default=1):.3f}")


def _with_output(model: Model) -> dict[str, Tensor]:
    """A tied embedding under both of its names."""
    table = model.tensors.get("token_embd.weight")
    return {**({"output.weight": table} if table else {}), **model.tensors}


def _kind(name: str) -> str:
    """The same for tensors that llama.cpp takes either fused or apart."""
    return re.sub(r"_lerp_(fused|[wkvrg])\.", "_lerp.", re.sub(r"\.attn_[qkv]\.", ".attn_qkv.", name))


def _similarity(ours: Tensor, theirs: Tensor) -> float:
    if ours.rows == 1:
        return float(np.isclose(floats_of(ours), floats_of(theirs), 0.01, 1e-6).mean())
    product, own, original = np.sum(parallel_map(lambda rows: _sums(ours, theirs, rows), ours.row_slices()), axis=0)
    return float(np.minimum(product / original, np.sqrt(original / max(own, original)))) if original else 1.0


def _running_order(name: str) -> tuple[float, str]:
    layer = re.match(r"blk\.(\d+)\.", name)
    return int(layer[1]) if layer else np.inf if name.startswith(("output", "cls")) else -1, name


def _sums(tensor: Tensor, original: Tensor, rows: slice) -> NDArray[np.float64]:
    """The three sums of a similarity. What all rows share is taken out, since it would survive a shuffle."""
    ours, theirs = decode(tensor.read(rows), tensor.type), decode(original.read(rows), original.type)
    if len(ours) > 1:
        ours, theirs = ours - ours.mean(axis=0), theirs - theirs.mean(axis=0)
    return np.array([np.einsum("ij,ij->", a, b) for a, b in ((ours, theirs), (ours, ours), (theirs, theirs))], float)
