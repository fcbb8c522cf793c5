"""Is each tensor a rounding of the source's? Divergence alone can miss one that is out of place."""

import re

import numpy as np
from numpy.typing import NDArray

from ggufsmith.checks.check import Check
from ggufsmith.core.model import Model, Tensor
from ggufsmith.core.threads import parallel_map
from ggufsmith.quant.codec import SUPPORTED, decode
from ggufsmith.quant.tensors import floats_of

# The least cosine between a matrix and its source. Misplaced rows give about 0, and two-bit rounding about 0.9.
# Vectors are not rounded, so for them it is the least share of entries that equal the source's.
MIN_SIMILARITY = 0.6


def check_weights(file: Model, source: Model) -> Check:
    """Each expert is judged on its own, and the first tensor in running order is named."""
    names = sorted(source.tensors.keys() & file.tensors.keys(), key=_running_order)
    if wrong := [n for n in names if file.tensors[n].size != source.tensors[n].size]:
        return Check("weights", "failed", f"{wrong[0]} has another shape than its source")
    names = [n for n in names if file.tensors[n].type in SUPPORTED]
    tasks = [(name, index) for name in names for index in range(source.tensors[name].matrices)]

    def similarity(task: tuple[str, int]) -> float:
        height = source.tensors[task[0]].rows // source.tensors[task[0]].matrices
        ours, theirs = (model.tensors[task[0]].select_rows(task[1] * height, height) for model in (file, source))
        if ours.rows == 1:
            return float(np.isclose(floats_of(ours), floats_of(theirs), 0.01, 1e-6).mean())
        product, own, original = np.sum(parallel_map(lambda rows: _sums(ours, theirs, rows), ours.row_slices()), axis=0)
        return float(product / max(np.sqrt(own * original), 1e-300)) if original else 1.0

    similarities = parallel_map(similarity, tasks)
    for (name, _), score in zip(tasks, similarities, strict=True):
        if not score >= MIN_SIMILARITY:
            return Check(
                "weights", "failed", f"{name} is unlike its source: similarity {score:.2f}, below {MIN_SIMILARITY}"
            )
    if not names:
        return Check("weights", "failed", "it shares no tensor with its source")
    return Check(
        "weights",
        "passed",
        f"{len(names)} of {len(file.tensors)} tensors compared; least similarity {min(similarities):.3f}",
    )


def _running_order(name: str) -> tuple[float, str]:
    layer = re.match(r"blk\.(\d+)\.", name)
    return int(layer[1]) if layer else np.inf if name.startswith(("output", "cls")) else -1, name


def _sums(tensor: Tensor, original: Tensor, rows: slice) -> NDArray[np.float64]:
    """The three sums of a cosine. What all rows share is taken out, since it would survive a shuffle."""
    ours, theirs = decode(tensor.read(rows), tensor.type), decode(original.read(rows), original.type)
    if len(ours) > 1:
        ours, theirs = ours - ours.mean(axis=0), theirs - theirs.mean(axis=0)
    return np.array([np.einsum("ij,ij->", a, b) for a, b in ((ours, theirs), (ours, ours), (theirs, theirs))], float)
