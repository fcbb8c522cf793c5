"""Each operation on the kernels against the same on torch, and its gradient against torch's autograd."""

import numpy as np
import pytest
import torch
from scipy.special import expit

from ggufsmith.runtime.backends import cpu
from ggufsmith.runtime.backends.cpu.tape import CONSTANT, GRADIENTS, Tape
from ggufsmith.runtime.backends.operations import Activation, Angles, Backend, Heads, Routing
from ggufsmith.runtime.backends.sequences import Cache, Sequences
from ggufsmith.runtime.backends.torch import Torch

DEVICE = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
ROWS = 280
PLAIN = Sequences.of([(140, 0)])


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def rows(width, seed=0):
    return normal(ROWS, width, seed=seed)


CHOICES = np.sort(np.argsort(rows(9))[:, :3])
SOME = np.arange(0, ROWS, 7)
TURNS = normal(140, 3)
# Each operation's arrays, and then its settings.
MIXERS = [
    ("attend", [rows(32), rows(16), rows(16, 1)], [None, Heads(8, 8, 0.3, 12, 2.0)]),
    ("attend", [rows(36), rows(12), rows(5)], [normal(3), Heads(12, 5, 0.3)]),
    ("convolve", [rows(21)], [normal(4, 21)]),
    (
        "delta_rule",
        [rows(18) / 4, rows(18, 1) / 4, rows(280), -abs(rows(4)) / 9, expit(rows(4, 1))],
        [np.array([0, 0, 1, 1])],
    ),
    (
        "delta_rule",
        [rows(18) / 4, rows(18, 1) / 4, rows(20), -abs(rows(4)) * 30, expit(rows(4, 1))],
        [np.array([0, 1, 0, 1])],
    ),
    ("wkv", [rows(30, seed) for seed in range(4)], [normal(3, 10)]),
]
CASES = [
    *((name, arrays, [*settings, PLAIN, ""]) for name, arrays, settings in MIXERS),
    *(("activate", [rows(21) * 5, rows(21, 1) * 5], [kind]) for kind in Activation),
    ("activate", [rows(21)], [None, Activation.GELU]),
    ("add", [rows(5), rows(5, 1)], []),
    ("add_bias", [rows(5)], [normal(3, 5), np.array([2])]),
    ("add_rows", [rows(5), normal(len(SOME), 5), normal(len(SOME))], [SOME]),
    *(("apply", [rows(5) * 3], [function]) for function in ("sigmoid", "tanh", "softplus", "squared_relu")),
    ("copy", [rows(5)], []),
    ("join", [rows(6), rows(4)], []),
    ("multiply", [rows(5), rows(5, 1)], []),
    *(("normalise", [rows(30) + 1], [normal(10), 0.1, centre]) for centre in (False, True)),
    *(("rotate", [rows(24)], [Angles(np.cos(TURNS), np.sin(TURNS), 8, halves)]) for halves in (False, True)),
    ("scale", [rows(5)], [normal(5)]),
    *(
        ("share_experts", [rows(9, 1)], [CHOICES, Routing(3, s, r), normal(9)])
        for s in (False, True)
        for r in (False, True)
    ),
    ("sigmoid_of_dot", [rows(21)], [normal(21)]),
    ("split", [rows(21)], [[2, 5], 3]),
    ("take_rows", [rows(5)], [SOME]),
]


def listed(result):
    return result if isinstance(result, list) else [result]


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs.detach().cpu(), 1e-3, 1e-4 * np.abs(ours).max())


def test_every_operation_is_here_or_has_no_gradient():
    operations = {name for name in vars(Backend) if not name.startswith("_")}
    assert {name for name, _, _ in CASES} == GRADIENTS.keys() == operations - CONSTANT


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(("name", "arrays", "settings"), CASES, ids=[case[0] for case in CASES])
def test_values_and_gradients(name, arrays, settings):
    device = Torch(DEVICE)
    tape = Tape(cpu)
    inputs = [x.copy() for x in arrays]
    leaves = [device.put(x).requires_grad_() for x in arrays]
    results = listed(getattr(tape, name)(*inputs, *settings))
    expected = listed(getattr(device, name)(*(leaf.clone() for leaf in leaves), *settings))
    for ours, theirs in zip(results, expected, strict=True):
        assert_close(ours, theirs)
        tape.give(ours, normal(*ours.shape, seed=9))
    torch.autograd.backward(expected, [device.put(normal(*y.shape, seed=9)) for y in expected])
    list(tape.rewind())
    for x, leaf in zip(inputs, leaves, strict=True):
        assert_close(tape.take(x), leaf.grad)


@pytest.mark.parametrize(("name", "arrays", "settings"), MIXERS, ids=[case[0] for case in MIXERS])
def test_branches_and_caches(name, arrays, settings):
    device = Torch(DEVICE)
    trees = Sequences.of([(70, 0), (6, 70), (60, 70), (4, 0)])
    expected = getattr(cpu, name)(*arrays, *settings, trees, "")
    assert_close(expected, getattr(device, name)(*map(device.put, arrays), *settings, trees, ""))
    cache = Cache(76)
    for past, count in ((0, 2), (2, 1), (3, 73)):
        part = [device.put(x[past : past + count]) for x in arrays]
        result = getattr(device, name)(*part, *settings, Sequences.of([(count, past)], cache), "")
        assert_close(expected[past : past + count], result)


def test_attention_that_is_not_causal():
    device = Torch(DEVICE)
    arrays = rows(32), rows(16), rows(16, 1)
    settings = None, Heads(8, 8, 0.3, causal=False), PLAIN, ""
    assert_close(cpu.attend(*arrays, *settings), device.attend(*map(device.put, arrays), *settings))


@pytest.mark.parametrize("routing", [Routing(3), Routing(3, True, True, 4, 2), Routing(2, False, False, 12, 3)])
@pytest.mark.parametrize("bias", [None, normal(12) / 10])
def test_the_choice_of_experts(routing, bias):
    device = Torch(DEVICE)
    expected = cpu.choose_experts(rows(12), bias, routing)
    assert np.array_equal(device.choose_experts(device.put(rows(12)), bias, routing), expected)
