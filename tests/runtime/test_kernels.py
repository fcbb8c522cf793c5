"""Each kernel against a few lines of NumPy."""

import numpy as np
import pytest
from scipy.special import expit, log_softmax, softmax

from ggufsmith.core.model import Tensor, Type
from ggufsmith.quant import codec
from ggufsmith.quant.codec import FLOAT_TYPES, decode, encode
from ggufsmith.quant.formats import FORMATS
from ggufsmith.runtime import ops
from ggufsmith.runtime.backend import Attention
from ggufsmith.runtime.matrix import Matrix
from ggufsmith.runtime.resident import pack_resident

pytestmark = pytest.mark.usefixtures("isa")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def rounded_to_bytes(x, block):
    blocks = x.reshape(len(x), -1, block)
    unit = np.abs(blocks).max(axis=2, keepdims=True) / np.float32(127)
    return (np.rint(blocks * (1 / unit)) * (unit.astype(np.float16) if block == 32 else unit)).reshape(x.shape)


@pytest.mark.parametrize("type", FORMATS, ids=lambda type: type.name)
@pytest.mark.parametrize("extreme", [False, True])
def test_quantized_products_round_activations_as_llama_cpp_does(type, extreme):
    block = FORMATS[type].block
    w, x = normal(75, 1024 + 3 * block), normal(139, 1024 + 3 * block)
    if extreme:  # the largest sums that the integers must hold
        w, x = np.abs(w) * 0.01 + np.where(np.arange(w.shape[1]) % 16, 1, -1), np.ones_like(x)
    data = encode(w, type)
    expected = rounded_to_bytes(x, block).astype(float) @ decode(data, type).T
    matrix = Matrix.pack(Tensor.from_bytes(w.shape, type, data))
    np.testing.assert_allclose(matrix(x), expected, *((1e-5, 3e-4) if matrix.scheme.per_word == 4 else (3e-4, 0.03)))


@pytest.mark.parametrize("type", FLOAT_TYPES, ids=lambda type: type.name)
@pytest.mark.parametrize("columns", [1, 45, 256, 300, 801])
def test_float_products(type, columns):
    w, x = normal(75, columns), normal(7, columns)
    w[0], x[0] = 1, 1
    data = encode(w, type)
    expected = x.astype(float) @ decode(data, type).T
    error = np.abs(Matrix.pack(Tensor.from_bytes(w.shape, type, data))(x) - expected)
    assert (error <= (1e-5 if type == Type.F32 else 1e-3) * (np.sqrt(columns) + np.abs(expected))).all()


@pytest.mark.parametrize("type", [*FORMATS, *FLOAT_TYPES], ids=lambda type: type.name)
@pytest.mark.parametrize("extreme", [False, True])
def test_resident_products_do_not_depend_on_the_other_tokens(type, extreme):
    block = FORMATS[type].block if type in FORMATS else 15
    w, x = normal(2, 21, 512 + 3 * block) * np.logspace(-3, 1, 21, dtype="f")[:, None], normal(7, 512 + 3 * block)
    if extreme:
        w, x = np.abs(w) * 0.01 + np.where(np.arange(w.shape[2]) % 16, 1, -1), np.ones_like(x)
    data = encode(w.reshape(42, -1), type)
    matrix, second = pack_resident([Tensor.from_bytes(w.shape, type, data)])[0], np.array([1])
    seen, weights = rounded_to_bytes(x, block) if type in FORMATS else x, decode(data, type)[21:]
    error = np.abs((result := matrix(x, second, None)) - seen.astype(float) @ weights.T)
    assert (error <= 1e-3 * np.abs(seen) @ np.abs(weights.T)).all()
    assert np.array_equal(result, np.concatenate([matrix(row[None], second, None) for row in x]))


@pytest.mark.parametrize("renormalise", [False, True])
def test_routing(renormalise):
    logits = np.round(normal(50, 11) * 2)  # with ties
    expected = np.sort(np.argsort(-logits, kind="stable")[:, :3])
    assert np.array_equal(ops.choose_experts(logits, 3), expected)
    shares = np.take_along_axis(softmax(logits, axis=1), expected, 1)
    shares /= shares.sum(axis=1, keepdims=True) if renormalise else 1
    np.testing.assert_allclose(ops.share_experts(logits, expected, renormalise, 0.5), 0.5 * shares, 1e-5)
    np.testing.assert_allclose(ops.sigmoid_of_dot(logits, logits[0]), expit(logits @ logits[0]), 1e-5, 1e-9)


def test_a_segment_sees_only_the_positions_that_it_keeps():
    q, k, v = (normal(40, 16 * n, seed=i) for i, n in enumerate((4, 2, 2)))

    def attended(rows, *segments):
        return ops.attend(q[rows], k[rows], v[rows], Attention(np.array(segments), 16, 0.3, 13))

    tree, branch = attended(np.r_[:40], (19, 0), (8, 19), (10, 19), (3, 0)), np.r_[:19, 27:37]
    assert np.array_equal(tree[branch], attended(branch, (29, 0)))
    assert np.array_equal(tree[37:], attended(np.r_[37:40], (3, 0)))


def test_the_self_test_passes():
    assert ops.kernels.self_test() == codec.kernels.self_test() == []


@pytest.mark.parametrize("centre", [False, True])
def test_norms(centre):
    x, weight = normal(5, 75) + 3, normal(75)
    centred = x - x.mean(axis=1, keepdims=True) * centre
    expected = centred / np.sqrt((centred**2).mean(axis=1, keepdims=True) + 0.1) * weight
    np.testing.assert_allclose(ops.normalise(x, weight, 0.1, centre), expected, atol=1e-5)


@pytest.mark.parametrize("gelu", [False, True])
def test_activations(gelu):
    x, gate = normal(3, 75), normal(3, 75, seed=1) * np.float32([[1], [5], [100]])
    slope = 2 * np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3) if gelu else gate
    expected = gate * expit(slope.astype(float))
    np.testing.assert_allclose(ops.activate(x.copy(), gate, gelu), x * expected, 1e-4, 1e-6)
    np.testing.assert_allclose(ops.activate(gate, None, gelu), expected, 1e-4, 1e-6)


@pytest.mark.parametrize("halves", [False, True])
def test_rope(halves):
    x, angles = normal(2, 5, 3, 26), normal(5, 11)
    first, second = (slice(0, 11), slice(11, 22)) if halves else (slice(0, 22, 2), slice(1, 22, 2))
    expected, turned = x.copy(), (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles)[:, None]
    expected[..., first], expected[..., second] = turned.real, turned.imag
    ops.rotate(x.reshape(10, -1), ops.Rope(np.cos(angles), np.sin(angles), 26, halves))
    np.testing.assert_allclose(x, expected, atol=1e-6)


@pytest.mark.parametrize(("length", "heads", "kv_heads", "size"), [(1, 1, 1, 2), (150, 6, 2, 20), (13, 2, 2, 270)])
@pytest.mark.parametrize(("window", "cap", "causal"), [(999, 0, True), (999, 0, False), (9, 3, True), (1, 50, True)])
def test_attention(length, heads, kv_heads, size, window, cap, causal):
    q, k, v = (normal(2, length, n, size, seed=i) for i, n in enumerate((heads, kv_heads, kv_heads)))
    keys, values = (a.repeat(heads // kv_heads, axis=2) for a in (k, v))
    scores, back = 0.3 * np.einsum("bqhd,bkhd->bhqk", q, keys), np.arange(length)[:, None] - np.arange(length)
    scores = np.where((back >= window) | (causal & (back < 0)), -np.inf, cap * np.tanh(scores / cap) if cap else scores)
    expected = np.einsum("bhqk,bkhd->bqhd", softmax(scores, axis=-1), values)
    how = Attention(np.array([[length, 0]]), size, 0.3, window, cap, causal)
    mixed = ops.attend(*(a.reshape(2 * length, -1) for a in (q, k, v)), how)
    np.testing.assert_allclose(mixed.reshape(q.shape), expected, atol=5e-5)


@pytest.mark.parametrize("size", [5, 64, 70])
def test_wkv(size):
    (r, k, v, w), bonus = (normal(2, 9, 3, size, seed=i) for i in range(4)), normal(3, size)
    state, expected = 0, np.empty_like(r)
    for t in range(9):
        kv = k[:, t, :, :, None] * v[:, t, :, None, :]
        expected[:, t] = np.einsum("bhi,bhij->bhj", r[:, t], state + bonus[..., None] * kv)
        state = np.exp(-np.exp(w[:, t, :, :, None])) * state + kv
    out = ops.wkv(*(a.reshape(18, -1) for a in (r, k, v, w)), bonus, 9)
    np.testing.assert_allclose(out.reshape(r.shape), expected, atol=1e-4)


def test_log_softmax_and_divergence():
    logits = normal(2, 4, 1003) * 6 - 100
    p, q = log_softmax(logits.astype(float), axis=-1)
    base, other = map(ops.log_softmax, logits)
    np.testing.assert_allclose(base, p, atol=1e-5)
    np.testing.assert_allclose(ops.divergence(base, other, -5), (np.exp(p) * (p - q) * (p > -5)).sum(axis=1), 1e-5)
