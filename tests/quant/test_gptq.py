import itertools

import gguf
import numpy as np
import pytest

from ggufsmith.core.model import Tensor, Type
from ggufsmith.quant.formats.codec import decode, encode
from ggufsmith.quant.formats.table import FORMATS
from ggufsmith.quant.rounding.correction import best_step, regress
from ggufsmith.quant.rounding.hessian import Gram, whole_sizes
from ggufsmith.quant.rounding.tolerance import Correction
from ggufsmith.quant.tensors import floats_of
from ggufsmith.runtime.backends import cpu
from ggufsmith.runtime.modules.batch import Route
from ggufsmith.runtime.modules.linear import Linear, Site
from ggufsmith.tuning import fitting
from ggufsmith.tuning.fitting import Fit, Move, rounded
from ggufsmith.tuning.lessons import Lesson, Uses

pytestmark = pytest.mark.usefixtures("isa")
WIDEST = Correction.among([Type.IQ1_S])


def problem(columns, tokens):
    """Weights, and calibration and held-out inputs whose features are correlated and of uneven size."""
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((columns, columns)) * np.arange(1, columns + 1)[:, None] ** -0.5
    x = (rng.standard_normal((tokens + 1000, columns)) @ mixing * rng.lognormal(0, 0.5, columns)).astype(np.float32)
    return (0.02 * rng.standard_t(5, (165, columns))).astype(np.float32), x[:tokens], x[tokens:]


def hessian_of(x, *types, unseen=()):
    return Gram(x.T @ x, len(x)).hessian(whole_sizes(types), unseen)


def weights_of(fit, w, type, bands=()):
    return decode(np.concatenate([data for _, data in fit.pieces(Tensor.from_floats(w), type, bands)]), type)


def fitted(w, seen, wanted, type, by_outputs=False, bands=()):
    """A matrix far wider than it is high is corrected by its outputs' errors."""

    def sites(x):
        route = Route(np.arange(len(x)), np.ones(len(x), np.float32))
        return [Site((Linear("w", Tensor.from_floats(w), None, "mixer"),), x, route)]

    assert by_outputs == sites(seen)[0].linears[0].is_wide
    uses = [Uses(np.ones(len(seen), np.float32), np.zeros(len(seen), np.float32))]
    hessian, move = Lesson(cpu, sites(wanted), uses).study(sites(seen), whole_sizes([type]), False, None)
    return weights_of(Fit(hessian, move, WIDEST, 9), w, type, bands)


# The bytes of a block that hold codes, as fields that each hold some of a code's bits: (start, stop, bits).
CODES = {
    Type.Q4_0: [(2, 18, 4)],
    Type.Q5_1: [(4, 8, 1), (8, 24, 4)],
    Type.Q3_K: [(0, 32, 1), (32, 96, 2)],
    Type.Q4_K: [(16, 144, 4)],
    Type.Q6_K: [(0, 128, 4), (128, 192, 2)],
    Type.IQ4_XS: [(8, 136, 4)],
}


def levels_of(data, type):
    """(codes, rows, columns): every value that each weight could take under its block's scales."""
    blocks = data.reshape(len(data), -1, FORMATS[type].block_bytes).copy()
    levels = []
    for code in itertools.product(*(range(1 << bits) for _, _, bits in CODES[type])):
        for part, (start, stop, bits) in zip(code, CODES[type], strict=True):
            blocks[:, :, start:stop] = part * (255 // ((1 << bits) - 1))
        levels.append(gguf.dequantize(blocks.reshape(data.shape), type))
    return np.stack(levels)


def error_ratio(type, tokens):
    """Held-out output error, against imatrix-weighted rounding."""
    w, x, held_out = problem(256 + FORMATS[type].block, tokens)
    fast = decode(encode(w, type, (x**2).sum(axis=0)), type)
    return np.sum((held_out @ (fitted(w, x, x, type, x.shape[1] > 2 * len(w)) - w).T) ** 2) / np.sum(
        (held_out @ (fast - w).T) ** 2
    )


@pytest.mark.parametrize("type", FORMATS, ids=lambda type: type.name)
def test_gptq_lowers_the_held_out_error_of_every_type(type):
    assert error_ratio(type, 2000) < (0.6 if FORMATS[type].block_bytes > 70 or FORMATS[type].block == 32 else 0.85)


@pytest.mark.parametrize("type", CODES, ids=lambda type: type.name)
def test_each_weight_is_rounded_as_gptq_would_on_the_same_scales(type):
    w, x, _ = problem(512, 2000)
    hessian = hessian_of(x, type)
    w = w.take(hessian.order, axis=1)
    data = rounded(w.copy(), hessian, type, 9).read_all()
    ours = decode(data, type).take(hessian.order, axis=1)
    grids = levels_of(data, type).take(hessian.order, axis=2)
    damped = (x.T @ x)[hessian.order][:, hessian.order].astype(float)
    damped[np.diag_indices(512)] = (np.linalg.inv(hessian.upper) ** 2) @ hessian.costs
    root = np.linalg.cholesky(np.linalg.inv(damped), upper=True)
    for j in range(512):
        nearest = np.abs(grids[:, :, j] - w[:, j]).min(axis=0)
        assert (np.abs(ours[:, j] - w[:, j]) <= nearest + 1e-3 * np.ptp(grids[:, :, j], axis=0) / len(grids)).all()
        w[:, j:] -= np.outer(w[:, j] - ours[:, j], root[j, j:] / root[j, j])


@pytest.mark.parametrize("tokens", [0, 1, 3, 10, 40, 200])
@pytest.mark.parametrize("type", [Type.Q2_K, Type.Q4_0, Type.Q4_K], ids=lambda type: type.name)
def test_an_expert_that_saw_few_tokens_is_no_worse_than_under_fast(type, tokens):
    assert error_ratio(type, tokens) <= 1.01


@pytest.mark.parametrize("type", [Type.Q4_0, Type.Q3_K, Type.IQ4_XS, Type.IQ2_S], ids=lambda type: type.name)
def test_rows_take_up_each_other_s_errors_where_the_next_layer_sums_them(type):
    w, x, held_out = problem(256, 2000)
    rng = np.random.default_rng(1)
    readers = [rng.standard_normal((rows, rows // 4), np.float32) for rows in (100, 65)]
    output_hessians = [Gram(reader @ reader.T, 1000).hessian(()) for reader in readers]
    hessian = hessian_of(x, type)

    def error(output_hessians):
        outputs = (
            held_out @ (floats_of(rounded(w.take(hessian.order, axis=1), hessian, type, 9, output_hessians)) - w).T
        )
        return np.array([np.sum((y @ r) ** 2) for y, r in zip(np.hsplit(outputs, [100]), readers, strict=True)])

    assert all(error(output_hessians) < 0.75 * error(()))
    unrelated = [Gram(np.eye(len(reader), dtype=np.float32), 1000).hessian(()) for reader in readers]
    np.testing.assert_allclose(error(unrelated), error(()), 0.05)


@pytest.mark.parametrize("by_outputs", [False, True])
def test_a_systematic_input_error_is_corrected_and_noise_is_not_fitted(by_outputs):
    w, x, held_out = problem(64, 600)
    w = w[:30] if by_outputs else w
    corrected = fitted(w, 0.9 * x, x, Type.F32, by_outputs)
    assert np.linalg.norm(held_out @ (0.9 * corrected - w).T) < 0.3 * np.linalg.norm(held_out @ (0.1 * w).T)
    noise = np.random.default_rng(1).standard_normal(x.shape, np.float32)
    least_squares = np.linalg.lstsq(x, noise @ w.T)[0].T
    assert np.linalg.norm(fitted(w, x, x + noise, Type.F32, by_outputs) - w) < 0.2 * np.linalg.norm(least_squares)


@pytest.mark.parametrize("tokens", [5, 60])
def test_a_rare_expert_does_not_chase_its_input_s_error(tokens):
    w, x, _ = problem(64, tokens)
    noise = 10 * np.random.default_rng(1).standard_normal(x.shape, np.float32)
    assert np.array_equal(fitted(w, x, x + noise, Type.F32), w)


def test_a_rare_expert_s_rows_do_not_take_up_each_other_s_errors():
    w, x, _ = problem(64, 60)
    bands = [Gram(np.ones((len(w), len(w)), np.float32), 1000).hessian(())]
    assert np.array_equal(fitted(w, x, x, Type.Q4_0), fitted(w, x, x, Type.Q4_0, bands=bands))


@pytest.mark.parametrize("is_of_inputs", [False, True])
def test_a_large_matrix_is_fitted_in_pieces_as_it_would_be_whole(monkeypatch, is_of_inputs):
    rng = np.random.default_rng(0)
    w, move = rng.standard_normal((2, 1200, 64), np.float32)
    readers = [rng.standard_normal((rows, 99), np.float32) for rows in (512, 512, 176)]
    bands = [Gram(reader @ reader.T, 9999).hessian(()) for reader in readers]
    hessian = hessian_of(problem(64, 600)[1], Type.Q4_0)
    fit = Fit(hessian, Move(move[:64] if is_of_inputs else move, 0.01, is_of_inputs), WIDEST, 9)
    whole = weights_of(fit, w, Type.Q4_0, bands)
    monkeypatch.setattr(fitting, "FITTED_WEIGHTS", 1)
    assert [first for first, _ in fit.pieces(Tensor.from_floats(w), Type.Q4_0)] == [0, 512, 1024]
    assert np.array_equal(weights_of(fit, w, Type.Q4_0, bands), whole)


def test_a_few_huge_tokens_do_not_ruin_the_matrix_for_the_rest():
    w, x, held_out = problem(64, 600)
    ordinary = np.linalg.norm(held_out @ (fitted(w, x, x, Type.Q4_0) - w).T)
    x[::100] = x[0]  # attention sinks are all alike
    x[::100, 5] = 30000
    assert np.linalg.norm(held_out @ (fitted(w, x, x, Type.Q4_0) - w).T) < 1.5 * ordinary


def test_a_correction_is_bounded_by_each_row_that_it_corrects():
    w, x, _ = problem(64, 600)
    small, correction = w.copy(), Correction.among([Type.Q4_K])
    small[:5] *= 0.01
    small[5] = 0
    move = weights_of(Fit(hessian_of(x), Move(w, 1.0, is_of_inputs=False), correction, 9), small, Type.F32) - small
    assert (np.linalg.norm(move, axis=1) <= 1.001 * correction.row * np.linalg.norm(small, axis=1)).all()
    assert np.linalg.norm(move) <= 1.001 * correction.matrix * np.linalg.norm(small)


@pytest.mark.parametrize("is_like_the_sums", [True, False])
def test_held_out_inputs_choose_the_damping(is_like_the_sums):
    _, x, held_out = problem(256, 2000)
    unseen = held_out if is_like_the_sums else np.random.default_rng(1).permuted(held_out, axis=0)
    usual, chosen = hessian_of(x), hessian_of(x, unseen=[unseen[:500]])
    errors = [np.sum((unseen[500:, hessian.order] @ hessian.upper.T) ** 2) for hessian in (chosen, usual)]
    assert errors[0] == errors[1] if is_like_the_sums else errors[0] < 0.9 * errors[1]


@pytest.mark.parametrize("share", [-1, 0.3, 1])
def test_a_correction_goes_only_as_far_as_held_out_tokens_bear_out(share):
    w, x, held_out = problem(64, 2000)
    hessian = hessian_of(x)
    move = regress([0.1 * half.T @ half for half in np.split(x, 2)], hessian)
    step = best_step(move, hessian, [(held_out, 0.1 * share * held_out)])
    move = weights_of(Fit(hessian, Move(move, step, is_of_inputs=True), WIDEST, 9), w, Type.F32) - w
    found, wanted = held_out @ move.T, 0.1 * held_out @ w.T
    assert np.sum(found * wanted) / np.sum(wanted**2) == pytest.approx(max(share, 0), abs=0.05)
