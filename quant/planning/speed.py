"""How fast llama.cpp runs each type on a CPU. `benchmarks/type_speeds.py` measures it; only the ratios matter."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufsmith.core.model import Type
from ggufsmith.quant.planning.presets import Plan


class Times(NamedTuple):
    """For each token."""

    generation: float
    prompt: float


# The least speeds, as shares of a preset's. They leave a margin over the 0.9 and 0.8 that are promised.
_SLOWEST = Times(0.94, 0.85)

# Picoseconds for each weight, on two Zen 3 cores with AVX2, in llama.cpp of August 2026.
_PER_WEIGHT = {
    Type.Q4_0: Times(23.2, 11.0),
    Type.Q4_1: Times(32.7, 24.9),
    Type.Q5_0: Times(37.7, 18.6),
    Type.Q5_1: Times(40.0, 30.2),
    Type.Q8_0: Times(39.3, 13.3),
    Type.Q2_K: Times(20.6, 14.9),
    Type.Q3_K: Times(28.3, 21.2),
    Type.Q4_K: Times(25.0, 9.9),
    Type.Q5_K: Times(33.4, 24.1),
    Type.Q6_K: Times(35.8, 20.0),
    Type.IQ4_NL: Times(23.6, 11.2),
    Type.IQ4_XS: Times(30.0, 22.6),
    Type.MXFP4: Times(24.7, 11.5),
    Type.TQ2_0: Times(13.1, 8.6),
    Type.TQ1_0: Times(24.0, 19.8),
    Type.IQ3_S: Times(71.6, 61.7),
    Type.IQ3_XXS: Times(59.8, 50.6),
    Type.IQ2_S: Times(60.3, 34.7),
    Type.IQ2_XS: Times(47.7, 40.2),
    Type.IQ2_XXS: Times(44.7, 37.3),
    Type.IQ1_M: Times(44.8, 37.6),
    Type.IQ1_S: Times(42.7, 35.7),
    Type.F16: Times(59.1, 10.5),
    Type.BF16: Times(70.3, 16.4),
    Type.F32: Times(117.1, 14.5),
}


def times_of(type: Type, weights: Times) -> Times:
    """Of a tensor of which a token meets so many weights."""
    each = _PER_WEIGHT[type]
    return Times(each.generation * weights.generation, each.prompt * weights.prompt)


def time_limits(presets: Iterable[Plan], fixed: Plan, weights: Mapping[str, Times]) -> Times:
    """What the tensors that are not `fixed` may take, to keep up with the slowest of these plans."""

    def total(plan: Plan) -> NDArray[np.float64]:
        return sum((np.array(times_of(plan[name], weights[name])) for name in plan if any(weights[name])), np.zeros(2))

    slowest = np.max([total(plan | fixed) for plan in presets], axis=0)
    return Times(*(slowest / _SLOWEST - total(fixed)))
