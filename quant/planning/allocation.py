"""Spends a byte budget on the tensors where bytes buy the most."""

import heapq
from collections.abc import Mapping
from typing import NamedTuple

from ggufsmith.core.model import Type


class Option(NamedTuple):
    bytes: int
    loss: float
    type: Type


def allocate(options: Mapping[str, list[Option]], budget: int) -> dict[str, Type]:
    """One option for each tensor, such that no option with less loss would still fit.

    Starting from the smallest, which the budget must cover, this keeps taking the upgrade that
    saves the most loss for each byte.
    """
    chosen = {name: min(choices) for name, choices in options.items()}
    spare = budget - sum(option.bytes for option in chosen.values())
    queue: list[tuple[float, str, Option]] = []

    def offer(name: str) -> None:
        now = chosen[name]
        upgrades = [
            ((option.loss - now.loss) / (option.bytes - now.bytes), name, option)
            for option in options[name]
            if option.loss <= now.loss and 0 < option.bytes - now.bytes <= spare
        ]
        if upgrades:
            heapq.heappush(queue, min(upgrades))

    for name in options:
        offer(name)
    while queue:
        _, name, option = heapq.heappop(queue)
        if (extra := option.bytes - chosen[name].bytes) <= spare:
            chosen[name] = option
            spare = spare - extra
        offer(name)
    return {name: option.type for name, option in chosen.items()}
