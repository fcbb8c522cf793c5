"""From logits to log-probabilities and divergences."""

import numpy as np
from numpy.typing import NDArray

from ggufsmith.core.model import Floats
from ggufsmith.runtime.backends.cpu.arrays import require
from ggufsmith.runtime.backends.cpu.isa import kernels

LOGIT_ROWS = 11  # one task's share
_LEAST_LOG = -40  # smaller probabilities would make denormal products


def log_softmax(logits: Floats) -> Floats:
    """Overwrites the logits."""
    kernels.log_softmax(logits)
    return logits


def softmax(logits: Floats) -> Floats:
    """Overwrites the logits."""
    np.maximum(log_softmax(logits), _LEAST_LOG, out=logits)
    np.exp(logits, out=logits)
    return logits


def divergence(base: Floats, other: Floats, floor: float) -> NDArray[np.float64]:
    """KL(base ‖ other) for each row of log-probabilities, over the base's entries above `floor`."""
    require(base.shape == other.shape, "a divergence")
    out = np.empty(len(base))
    kernels.divergence(base, other, floor, out)
    return out
