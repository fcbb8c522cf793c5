import numpy as np
import pytest
from scipy.optimize import LinearConstraint, milp

from ggufsmith.core.model import Type
from ggufsmith.quant.formats.table import FORMATS
from ggufsmith.quant.planning.allocation import Option, allocate
from ggufsmith.quant.planning.speed import Times, time_limits, times_of

BITS = {Type.Q2_K: 2.6, Type.IQ3_XXS: 3.1, Type.Q3_K: 3.4, Type.IQ4_XS: 4.25, Type.Q4_K: 4.5, Type.Q5_K: 5.5}
BITS |= {Type.Q6_K: 6.6, Type.Q8_0: 8.5}


def problem(seed):
    rng = np.random.default_rng(seed)
    options = {}
    for name in map(str, range(60)):
        size = int(rng.choice([1000, 4000, 20000]))
        weight = size * rng.lognormal(0, 1.5)
        options[name] = [
            Option(int(size * bits), weight * 4**-bits * rng.uniform(0.8, 1.2), type, times_of(type, Times(size, size)))
            for type, bits in BITS.items()
        ]
    return options


def totals(options, plan):
    """Loss, bytes and both times."""
    chosen = [option for name, row in options.items() for option in row if option.type == plan[name]]
    return np.sum([(option.loss, option.bytes, *option.times) for option in chosen], axis=0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("preset", [Type.Q3_K, Type.Q4_K, Type.Q6_K])
def test_an_allocation_keeps_every_limit_and_is_near_the_optimum(seed, preset):
    options = problem(seed)
    limits = totals(options, dict.fromkeys(options, preset))[1:] / (1, 0.94, 0.85)
    loss, *used = totals(options, allocate(options, int(limits[0]), Times(*limits[1:])))
    assert (used <= limits).all()

    flat = np.array([(option.loss, option.bytes, *option.times) for row in options.values() for option in row]).T
    one_each = LinearConstraint(np.kron(np.eye(len(options)), np.ones(len(BITS))), 1, 1)
    bound = milp(flat[0], constraints=[one_each, LinearConstraint(flat[1:] / limits[:, None], ub=1)]).fun
    assert bound <= loss < 1.05 * bound


def test_limits_that_nothing_meets_give_the_quickest_that_fits():
    options = problem(0)
    budget = sum(row[0].bytes for row in options.values())
    assert set(allocate(options, budget, Times(1, 1)).values()) == {Type.Q2_K}


def test_every_type_has_a_speed():
    assert all(min(times_of(type, Times(1, 1))) > 0 for type in (*FORMATS, Type.F16, Type.BF16, Type.F32))


def test_a_slow_type_that_the_user_fixed_takes_no_time_from_the_other_tensors():
    weights, preset = dict.fromkeys("ab", Times(1, 1)), dict.fromkeys("ab", Type.Q4_K)
    assert (np.array(time_limits([preset], {"a": Type.IQ3_S}, weights)) > times_of(Type.Q4_K, weights["b"])).all()
