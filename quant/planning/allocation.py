"""Spends a byte budget on the tensors where bytes buy the most, within limits on the time that a token takes."""

import heapq
from collections.abc import Mapping
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufsmith.core.model import Type
from ggufsmith.quant.planning.speed import Times

_GAP = 0.005  # of the least loss, within which the search ends
_NODES = 200  # and so does it after so many branches
_WORST_LOSS = 1e3  # of one option, in losses of the whole file without limits on time
_OVERRUN_LOSS = 1e6  # of taking twice the time allowed
_MARGIN = 1e-5  # of each limit, for the solver's tolerance
_UNLIMITED = Times(np.inf, np.inf)


class Option(NamedTuple):
    bytes: int
    loss: float
    type: Type
    times: Times = Times(0, 0)


Options = Mapping[str, list[Option]]
Choice = dict[str, Option]


def allocate(options: Options, budget: int, limits: Times = _UNLIMITED) -> dict[str, Type]:
    """One option for each tensor, such that no option with less loss would still fit, in bytes and in time.

    The budget must cover the smallest options. If nothing meets the limits, the result is what comes nearest.
    """
    smallest = {name: min(choices) for name, choices in options.items()}
    chosen = _upgraded(smallest, options, budget, _UNLIMITED)
    if (_total_times(chosen) > limits).any():
        solved = _solved(options, budget, limits, sum(option.loss for option in chosen.values())) or smallest
        chosen = _upgraded(solved, options, budget, Times(*np.maximum(limits, _total_times(solved))))
    return {name: option.type for name, option in chosen.items()}


def _solved(options: Options, budget: int, limits: Times, unit: float) -> Choice | None:
    """As an integer program. Its variables are the options, and how far each limit on time is overrun."""
    from scipy import sparse
    from scipy.optimize import Bounds, LinearConstraint, milp

    flat = [(name, option) for name, row in options.items() for option in row]
    losses = np.fmin([option.loss / (unit or 1) for _, option in flat], _WORST_LOSS)
    shares = np.array([(option.bytes, *option.times) for _, option in flat]) / (budget, *limits)
    one_each = sparse.block_diag([np.ones((1, len(row))) for row in options.values()] + [np.zeros((0, 2))])
    within = LinearConstraint(np.hstack([shares.T, -np.eye(3)[:, 1:]]), ub=1 - _MARGIN)
    result = milp(
        np.append(losses, [_OVERRUN_LOSS] * 2),
        constraints=[LinearConstraint(one_each, 1, 1), within],
        integrality=[1] * len(flat) + [0, 0],
        bounds=Bounds(0, [1] * len(flat) + [np.inf] * 2),
        options={"mip_rel_gap": _GAP, "node_limit": _NODES},
    )
    return None if result.x is None else dict(compress(flat, result.x > 0.5))


def _upgraded(start: Choice, options: Options, budget: int, limits: Times) -> Choice:
    """Keeps taking the change that saves the most loss for each byte, until none fits."""
    chosen = dict(start)
    spare_bytes = budget - sum(option.bytes for option in chosen.values())
    spare_generation, spare_prompt = (limits - _total_times(chosen)).tolist()
    queue: list[tuple[float, str, Option]] = []

    def fits(now: Option, option: Option) -> bool:
        return bool(
            option.bytes - now.bytes <= spare_bytes
            and option.times.generation - now.times.generation <= spare_generation
            and option.times.prompt - now.times.prompt <= spare_prompt
        )

    def offer(name: str) -> None:
        now = chosen[name]
        changes = [
            ((option.loss - now.loss) / max(1, option.bytes - now.bytes), name, option)
            for option in options[name]
            if (option.loss, -option.bytes) < (now.loss, -now.bytes) and fits(now, option)
        ]
        if changes:
            heapq.heappush(queue, min(changes))

    for name in options:
        offer(name)
    while queue:
        _, name, option = heapq.heappop(queue)
        if fits(now := chosen[name], option):
            chosen[name] = option
            spare_bytes -= option.bytes - now.bytes
            spare_generation -= option.times.generation - now.times.generation
            spare_prompt -= option.times.prompt - now.times.prompt
        offer(name)
    return chosen


def _total_times(choice: Choice) -> NDArray[np.float64]:
    return sum((np.array(option.times) for option in choice.values()), np.zeros(2))
