"""Which experts a token goes to, and how much each one's result counts."""

import numpy as np

from ggufsmith.core.model import Floats, Ints
from ggufsmith.runtime.backends.cpu.arrays import require
from ggufsmith.runtime.backends.cpu.isa import kernels
from ggufsmith.runtime.backends.cpu.replay import call
from ggufsmith.runtime.backends.cpu.rows import sigmoid
from ggufsmith.runtime.backends.cpu.scores import softmax
from ggufsmith.runtime.backends.cpu.tape import Pull, gradient_of
from ggufsmith.runtime.backends.operations import Routing


def sigmoid_of_dot(x: Floats, weight: Floats) -> Floats:
    require(weight.shape == x.shape[1:], "a gate")
    out = np.empty(len(x), np.float32)
    call(kernels.sigmoid_of_dot, x, weight, out)
    return out


@gradient_of(sigmoid_of_dot)
def _sigmoid_of_dot_back(x: Floats, weight: Floats) -> Pull:
    gates = sigmoid_of_dot(x, weight)
    return lambda g: [np.outer(g * gates * (1 - gates), weight)]


def choose_experts(logits: Floats, bias: Floats | None, routing: Routing) -> Ints:
    experts = logits.shape[1]
    require(bias is None or bias.shape == (experts,), "routing")
    require(
        routing.used <= experts and routing.groups_used <= routing.groups and not experts % routing.groups, "routing"
    )
    choices = np.zeros((len(logits), routing.used), np.int64)
    call(kernels.choose_experts, logits, bias, routing, choices)
    return choices


def share_experts(logits: Floats, choices: Ints, routing: Routing, scales: Floats) -> Floats:
    require(
        len(choices) == len(logits) and 0 <= choices.min() <= choices.max() < len(scales) == logits.shape[1], "routing"
    )
    shares = np.empty(choices.shape, np.float32)
    call(kernels.share_experts, logits, choices, routing, scales, shares)
    return shares.reshape(-1)


@gradient_of(share_experts)
def _share_experts_back(logits: Floats, choices: Ints, routing: Routing, scales: Floats) -> Pull:
    def pull(g: Floats) -> list[Floats]:
        shares = share_experts(logits, choices, routing, np.ones_like(scales)).reshape(choices.shape)
        at_logs = g.reshape(choices.shape) * scales[choices] * shares  # at the logarithms of the chosen scores
        if routing.renormalise:
            at_logs -= shares * at_logs.sum(axis=1, keepdims=True)
        out = np.zeros_like(logits)
        np.put_along_axis(out, choices, at_logs, axis=1)
        if routing.sigmoid:
            return [out * sigmoid(-logits)]
        return [out - softmax(logits.copy()) * at_logs.sum(axis=1, keepdims=True)]

    return pull
