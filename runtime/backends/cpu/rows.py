"""Norms, biases and activations, which take each token alone."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from ggufsmith.core.memory import new_floats
from ggufsmith.core.model import Floats, Ints
from ggufsmith.runtime.backends.cpu.arrays import by_rows, by_size, dots, require
from ggufsmith.runtime.backends.cpu.isa import kernels
from ggufsmith.runtime.backends.cpu.replay import call, call_numpy
from ggufsmith.runtime.backends.cpu.tape import Pull, gradient_of
from ggufsmith.runtime.backends.operations import Activation, Elementwise


def normalise(x: Floats, weight: Floats, epsilon: float, centre: bool) -> Floats:
    out = new_floats(*x.shape)

    def work(heads: Floats, normed: Floats) -> None:
        call(
            kernels.normalise, heads.reshape(-1, len(weight)), weight, epsilon, centre, normed.reshape(-1, len(weight))
        )

    by_rows(work, by_size(x, len(weight)), out)
    return out


@gradient_of(normalise)
def _normalise_back(x: Floats, weight: Floats, epsilon: float, centre: bool) -> Pull:
    size = len(weight)
    seen = by_size(x, size)
    seen = seen - seen.mean(axis=2, keepdims=True) if centre else seen.copy()

    def pull(g: Floats) -> list[Floats]:
        slopes = by_size(g, size)
        slopes *= weight
        power = dots(seen, seen) / size + epsilon
        if centre:
            slopes -= slopes.mean(axis=2, keepdims=True)
        slopes -= seen * (dots(slopes, seen) / (size * power))
        slopes /= np.sqrt(power)
        return [g]

    return pull


def add_bias(x: Floats, biases: Floats, index: Ints) -> Floats:
    require(biases.shape[1:] == x.shape[1:], "a bias")
    call(kernels.add_bias, x, biases, index)
    return x


@gradient_of(add_bias)
def _add_bias_back(x: Floats, biases: Floats, index: Ints) -> Pull:
    return lambda g: [g]


def activate(x: Floats, gate: Floats | None, kind: Activation) -> Floats:
    require(x.flags.c_contiguous and (gate is None or gate.shape == x.shape), "an activation")

    def work(values: Floats, gates: Floats) -> None:
        call(kernels.activate, values.reshape(-1), None if gate is None else gates.reshape(-1), kind)

    by_rows(work, x, x if gate is None else gate)
    return x


@gradient_of(activate)
def _activate_back(x: Floats, gate: Floats | None, kind: Activation) -> Pull:
    seen = x.copy()

    def pull(g: Floats) -> list[Floats]:
        values = np.ones_like(seen) if gate is None else seen
        gates = seen if gate is None else gate.copy()
        kernels.activate_back(values.reshape(-1), gates.reshape(-1), kind, g.reshape(-1))
        return [gates] if gate is None else [values, gates]

    return pull


def sigmoid(x: Floats) -> Floats:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * x), np.float32)


class _Function(NamedTuple):
    value: Callable[[Floats], Floats]
    slope: Callable[[Floats], Floats]


_FUNCTIONS: dict[Elementwise, _Function] = {
    "sigmoid": _Function(sigmoid, lambda x: sigmoid(x) * sigmoid(-x)),
    "tanh": _Function(np.tanh, lambda x: 1 - np.tanh(x) ** 2),
    "softplus": _Function(lambda x: np.logaddexp(x, np.float32(0)), lambda x: np.exp(-np.logaddexp(-x, np.float32(0)))),
    "squared_relu": _Function(lambda x: np.square(np.maximum(x, 0)), lambda x: 2 * np.maximum(x, 0)),
}


def apply(x: Floats, function: Elementwise) -> Floats:
    value = _FUNCTIONS[function].value
    by_rows(partial(call_numpy, lambda part: np.copyto(part, value(part))), x)
    return x


@gradient_of(apply)
def _apply_back(x: Floats, function: Elementwise) -> Pull:
    slopes = _FUNCTIONS[function].slope(x)
    return lambda g: [g * slopes]
