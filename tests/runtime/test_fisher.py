import numpy as np

from ggufsmith.runtime.modules.batch import Route
from ggufsmith.runtime.modules.linear import Linear, Site
from ggufsmith.runtime.passes.gradients import Trace
from ggufsmith.tuning.fisher import Fisher


def trace(names, rows, gradients):
    linears = tuple(Linear(name, None, None, "neurons" if "ffn_up" in name else "mixer") for name in names)
    site = Site(linears, np.zeros((len(rows), 1), np.float32), Route(np.array(rows), np.ones(len(rows), np.float32)))
    return Trace.of(site, gradients)


def test_neurons_have_no_output_hessian(tmp_path):
    fisher, name = Fisher(tmp_path, 2), "blk.0.ffn_up_exps.weight"
    fisher.observe([trace((name,), [0, 1], [np.ones((2, 4), np.float32)])])
    assert fisher.output_hessians(name) == []


def test_output_hessians_cover_each_matrix_in_bands_and_sum_over_passes(tmp_path):
    rng, names, fisher = (
        np.random.default_rng(0),
        ("blk.0.attn_q.weight", "blk.0.attn_k.weight"),
        Fisher(tmp_path, 1800),
    )
    q, k = (rng.standard_normal((2, 900, rows), np.float32) for rows in (600, 40))
    q[..., 513] += 3 * q[..., 599]
    for half in range(2):
        fisher.observe([trace(names, range(900), [q[half], k[half]])])
    assert [len(band.order) for name in names for band in fisher.output_hessians(name)] == [512, 88, 40]
    band = fisher.output_hessians(names[0])[1]
    inverse, last = np.linalg.inv(band.upper), q.reshape(1800, 600)[:, 512 + band.order]
    apart = ~np.eye(88, dtype=bool)  # the diagonal is damped
    np.testing.assert_allclose(
        (inverse * band.costs @ inverse.T)[apart], (last.T @ last)[apart], atol=0.005 * len(last)
    )
