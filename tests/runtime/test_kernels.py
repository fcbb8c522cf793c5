"""Each kernel against a few lines of NumPy."""

import numpy as np
import pytest
from scipy.special import expit, log_softmax, softmax

from ggufsmith.core.model import Tensor, Type
from ggufsmith.quant.formats import codec
from ggufsmith.quant.formats.codec import FLOAT_TYPES, decode, encode
from ggufsmith.quant.formats.table import FORMATS
from ggufsmith.runtime.backends import cpu
from ggufsmith.runtime.backends.cpu import scores as scoring
from ggufsmith.runtime.backends.cpu.resident import pack_resident
from ggufsmith.runtime.backends.operations import Activation, Angles, Heads, Precision, Routing, Sample
from ggufsmith.runtime.backends.sequences import Cache, Sequences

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
    matrix = cpu.pack(Tensor.from_bytes(w.shape, type, data))
    np.testing.assert_allclose(matrix(x), expected, *((1e-5, 3e-4) if matrix.scheme.per_word == 4 else (3e-4, 0.03)))


@pytest.mark.parametrize("type", FLOAT_TYPES, ids=lambda type: type.name)
@pytest.mark.parametrize("columns", [1, 45, 256, 300, 801])
def test_float_products(type, columns):
    w, x = normal(75, columns), normal(7, columns)
    w[0], x[0] = 1, 1
    data = encode(w, type)
    expected = x.astype(float) @ decode(data, type).T
    error = np.abs(cpu.pack(Tensor.from_bytes(w.shape, type, data))(x) - expected)
    assert (error <= (1e-5 if type == Type.F32 else 1e-3) * (np.sqrt(columns) + np.abs(expected))).all()


@pytest.mark.parametrize("columns", [1, 45, 256, 300, 801])
@pytest.mark.parametrize("lit", ["all", "pairs", "every other", "few"])
def test_rough_products_keep_eight_bits_and_never_overflow(columns, lit):
    """The first rows are alike on both sides, which gives the greatest sums."""
    w, x = normal(75, columns), normal(7, columns, seed=1)
    places = np.arange(columns)
    w[0] = x[0] = {"all": 1, "pairs": places % 4 < 2, "every other": places % 2, "few": places % 128 < 7}[lit]
    w[1], x[1] = -w[0], w[2]
    error = np.abs(cpu.pack(Tensor.from_floats(w), Precision.ROUGH)(x) - x @ w.T)
    sizes = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(w, axis=1))
    assert (error <= 0.04 * sizes).all()
    assert np.median(error[2:, 2:] / sizes[2:, 2:]) < 0.02 / np.sqrt(columns)


@pytest.mark.parametrize("columns", [139, 1700])
def test_moments_are_weighted_sums_over_tokens(columns):
    x, t, gains = normal(2500, columns), normal(2500, 5), abs(normal(2500))
    left, right = ([*map(Sample, np.split(a, [9, 9, 2100]), np.split(gains, [9, 9, 2100]))] for a in (t, x))
    for ours, other in ((cpu.moments(left, right), t), (cpu.moments(None, right), x)):
        expected = (other * gains[:, None] ** 2).T @ x
        assert np.abs(ours - expected).max() < 0.005 * (gains**2).sum()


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
    error = np.abs((result := matrix(x, second, Cache(1))) - seen.astype(float) @ weights.T)
    assert (error <= 1e-3 * np.abs(seen) @ np.abs(weights.T)).all()
    assert np.array_equal(result, np.concatenate([matrix(row[None], second, Cache(1)) for row in x]))


@pytest.mark.parametrize("renormalise", [False, True])
@pytest.mark.parametrize("sigmoid", [False, True])
def test_routing(sigmoid, renormalise):
    logits = np.round(normal(50, 11) * 2)  # with ties
    routing = Routing(3, sigmoid, renormalise)
    expected = np.sort(np.argsort(-logits, kind="stable")[:, :3])
    assert np.array_equal(cpu.choose_experts(logits, None, routing), expected)
    shares = np.take_along_axis(expit(logits) if sigmoid else softmax(logits, axis=1), expected, 1)
    shares /= shares.sum(axis=1, keepdims=True) if renormalise else 1
    scales = normal(11)
    np.testing.assert_allclose(
        cpu.share_experts(logits, expected, routing, scales), (scales[expected] * shares).ravel(), 1e-5
    )
    np.testing.assert_allclose(cpu.sigmoid_of_dot(logits, logits[0]), expit(logits @ logits[0]), 1e-5, 1e-9)


@pytest.mark.parametrize("sigmoid", [False, True])
def test_routing_in_groups_under_a_bias(sigmoid):
    logits = normal(50, 20)
    bias = normal(20) / 10
    groups = ((expit(logits) if sigmoid else softmax(logits, axis=1)) + bias).reshape(50, 5, 4)
    groups[(-np.sort(groups)[..., -2:].sum(axis=2)).argsort().argsort() >= 2] = -np.inf
    expected = np.sort(np.argsort(-groups.reshape(50, 20))[:, :3])
    assert np.array_equal(cpu.choose_experts(logits, bias, Routing(3, sigmoid, True, 5, 2)), expected)


def test_routing_names_real_experts_even_for_nan():
    choices = cpu.choose_experts(np.full((1, 6), np.nan, np.float32), normal(6), Routing(2, False, True, 3, 1))
    assert len(set(choices[0]) & set(range(6))) == 2


KEY_OF = np.array([0, 1, 0, 1])
MIXERS = {
    "attention": lambda x, over: cpu.attend(x(64), x(32, 1), x(24), normal(4), Heads(16, 12, 0.3, 13), over, ""),
    "convolution": lambda x, over: cpu.convolve(x(21), normal(4, 21), over, ""),
    "delta rule": lambda x, over: cpu.delta_rule(
        x(18) / 3, x(18, 1) / 3, x(140), -abs(x(4)), expit(x(4, 1)), KEY_OF, over, ""
    ),
    "wkv": lambda x, over: cpu.wkv(x(50), x(50, 1), x(50, 2), x(50, 3), normal(5, 10), over, ""),
}


@pytest.mark.parametrize("mixer", MIXERS.values(), ids=MIXERS)
def test_a_segment_sees_only_the_positions_that_it_keeps(mixer):
    def mixed(rows, *segments, cache=None):
        return mixer(lambda width, seed=0: normal(40, width, seed=seed)[rows], Sequences.of(segments, cache))

    tree = mixed(np.r_[:40], (19, 0), (8, 19), (10, 19), (3, 0))
    branch = np.r_[:19, 27:37]
    assert np.array_equal(tree[branch], mixed(branch, (29, 0)))
    assert np.array_equal(tree[37:], mixed(np.r_[37:40], (3, 0)))
    cache = Cache(29)
    steps = [mixed(branch[past : past + rows], (rows, past), cache=cache) for rows, past in ((2, 0), (1, 2), (26, 3))]
    assert np.array_equal(tree[branch], np.concatenate(steps))


def test_the_self_test_passes():
    assert scoring.kernels.self_test() == codec.kernels.self_test() == []


@pytest.mark.parametrize("centre", [False, True])
def test_norms(centre):
    x, weight = normal(5, 75) + 3, normal(75)
    centred = x - x.mean(axis=1, keepdims=True) * centre
    expected = centred / np.sqrt((centred**2).mean(axis=1, keepdims=True) + 0.1) * weight
    np.testing.assert_allclose(cpu.normalise(x, weight, 0.1, centre), expected, atol=1e-5)


@pytest.mark.parametrize("kind", [Activation.SILU, Activation.GELU])
def test_activations(kind):
    x = normal(3, 75)
    gate = normal(3, 75, seed=1) * np.float32([[1], [5], [100]])
    slope = 2 * np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3) if kind == Activation.GELU else gate
    expected = gate * expit(slope.astype(float))
    np.testing.assert_allclose(cpu.activate(x.copy(), gate, kind), x * expected, 1e-4, 1e-6)
    np.testing.assert_allclose(cpu.activate(gate, None, kind), expected, 1e-4, 1e-6)


def test_the_clamped_activation():
    x, gate = normal(2, 3, 75) * 6
    expected = (x.clip(-7, 7) + 1) * np.minimum(gate, 7) * expit(1.702 * np.minimum(gate, 7))
    np.testing.assert_allclose(cpu.activate(x, gate, Activation.CLAMPED_SILU), expected, 1e-4, 1e-6)


@pytest.mark.parametrize("halves", [False, True])
def test_rope(halves):
    x, angles = normal(2, 5, 3, 26), normal(5, 11)
    first, second = (slice(0, 11), slice(11, 22)) if halves else (slice(0, 22, 2), slice(1, 22, 2))
    expected, turned = x.copy(), (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles)[:, None]
    expected[..., first], expected[..., second] = turned.real, turned.imag
    cpu.rotate(x.reshape(10, -1), Angles(np.cos(angles), np.sin(angles), 26, halves))
    np.testing.assert_allclose(x, expected, atol=1e-6)


@pytest.mark.parametrize(("length", "heads", "kv_heads", "size"), [(1, 1, 1, 2), (150, 6, 2, 20), (13, 2, 2, 270)])
@pytest.mark.parametrize(("window", "cap", "causal"), [(999, 0, True), (999, 0, False), (9, 3, True), (1, 50, True)])
def test_attention(length, heads, kv_heads, size, window, cap, causal):
    q, k, v = (normal(2, length, n, size, seed=i) for i, n in enumerate((heads, kv_heads, kv_heads)))
    keys, values = (a.repeat(heads // kv_heads, axis=2) for a in (k, v))
    scores, back = 0.3 * np.einsum("bqhd,bkhd->bhqk", q, keys), np.arange(length)[:, None] - np.arange(length)
    scores = np.where((back >= window) | (causal & (back < 0)), -np.inf, cap * np.tanh(scores / cap) if cap else scores)
    expected = np.einsum("bhqk,bkhd->bqhd", softmax(scores, axis=-1), values)
    how = Heads(size, size, 0.3, window, cap, causal)
    mixed = cpu.attend(*(a.reshape(2 * length, -1) for a in (q, k, v)), None, how, Sequences.of([(length, 0)]), "")
    np.testing.assert_allclose(mixed.reshape(q.shape), expected, atol=5e-5)


def test_attention_with_sinks_and_smaller_values():
    q, k, v = normal(30, 3, 90), normal(30, 90), normal(30, 20)
    sinks = np.float32([-50, 1, 50])
    scores = np.where(np.tri(30), 0.1 * np.einsum("qhd,kd->hqk", q, k), -np.inf)
    weights = softmax(np.dstack([scores, sinks[:, None].repeat(30, axis=1)]), axis=-1)[..., :-1]
    mixed = cpu.attend(q.reshape(30, -1), k, v, sinks, Heads(90, 20, 0.1), Sequences.of([(30, 0)]), "")
    np.testing.assert_allclose(mixed, np.einsum("hqk,kd->qhd", weights, v).reshape(30, -1), atol=1e-5)


def test_convolution():
    x = normal(2, 9, 21)
    taps = normal(4, 21)
    padded = np.pad(x, ((0, 0), (3, 0), (0, 0)))
    expected = sum(tap * padded[:, i : i + 9] for i, tap in enumerate(taps))
    out = cpu.convolve(x.reshape(18, -1), taps, Sequences.of([(9, 0)]), "")
    np.testing.assert_allclose(out.reshape(x.shape), expected, atol=1e-5)


@pytest.mark.parametrize(("key_size", "value_size"), [(3, 5), (128, 128), (20, 70)])
def test_the_delta_rule(key_size, value_size):
    q, k = normal(2, 9, 2, key_size) / np.float32(key_size**0.5)
    v = normal(9, 4, value_size)
    log_decay = -np.abs(normal(9, 4)) * np.float32([0.01, 1, 1, 100])
    beta = expit(normal(9, 4, seed=1))
    state = np.zeros((4, key_size, value_size))
    expected = np.empty_like(v)
    for t in range(9):
        state *= np.exp(log_decay[t])[:, None, None]
        miss = v[t] - np.einsum("hi,hij->hj", k[t, KEY_OF], state)
        state += np.einsum("h,hi,hj->hij", beta[t], k[t, KEY_OF], miss)
        expected[t] = np.einsum("hi,hij->hj", q[t, KEY_OF], state)
    out = cpu.delta_rule(*(a.reshape(9, -1) for a in (q, k, v)), log_decay, beta, KEY_OF, Sequences.of([(9, 0)]), "")
    np.testing.assert_allclose(out.reshape(v.shape), expected, atol=1e-5)


@pytest.mark.parametrize("size", [5, 64, 70])
def test_wkv(size):
    (r, k, v, w), bonus = (normal(2, 9, 3, size, seed=i) for i in range(4)), normal(3, size)
    state, expected = 0, np.empty_like(r)
    for t in range(9):
        kv = k[:, t, :, :, None] * v[:, t, :, None, :]
        expected[:, t] = np.einsum("bhi,bhij->bhj", r[:, t], state + bonus[..., None] * kv)
        state = np.exp(-np.exp(w[:, t, :, :, None])) * state + kv
    out = cpu.wkv(*(a.reshape(18, -1) for a in (r, k, v, w)), bonus, Sequences.of([(9, 0)]), "")
    np.testing.assert_allclose(out.reshape(r.shape), expected, atol=1e-4)


def test_log_softmax_and_divergence():
    logits = normal(2, 4, 1003) * 6 - 100
    p, q = log_softmax(logits.astype(float), axis=-1)
    base, other = map(scoring.log_softmax, logits)
    np.testing.assert_allclose(base, p, atol=1e-5)
    np.testing.assert_allclose(scoring.divergence(base, other, -5), (np.exp(p) * (p - q) * (p > -5)).sum(axis=1), 1e-5)
