"""Compiles the search for a lattice's nearest point into a short list of sums and minimums.

A point's error is a sum of one term for each coordinate. Points share halves, and the sets of second
halves that go with each first half overlap, so a few hundred steps find the best of thousands exactly.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import numpy as np

from ggufsmith.quant.formats.lattice import Lattice

SLOTS = 1024  # as in lattice.pxi


@dataclass(frozen=True)
class Circuit:
    """Slots start with the terms, by coordinate and level. Each step reads two slots and fills the next."""

    steps: bytes  # uint16 slots times 4: the sums, then the minimums, then the pairs whose least sum is the answer
    sums: int
    minimums: int


@cache
def circuit_for(lattice: Lattice) -> Circuit:
    levels = len(lattice.levels)
    half = lattice.dimensions // 2
    terms = levels * lattice.dimensions
    steps = list[tuple[int, int]]()
    depths = [0] * terms

    def step(a: int, b: int) -> int:
        steps.append((a, b))
        depths.append(1 + max(depths[a], depths[b]))
        return terms + len(steps) - 1

    @cache
    def total(first: int, digits: tuple[int, ...]) -> int:
        if (middle := len(digits) // 2) == 0:
            return first * levels + digits[0]
        return step(total(first, digits[:middle]), total(first + middle, digits[middle:]))

    # Sets of slots are bit masks.
    endings: dict[int, int] = defaultdict(int)
    for point in map(tuple, lattice.digits.tolist()):
        endings[total(0, point[:half])] |= 1 << total(half, point[half:])
    sums = len(steps)
    depths_of_sums = depths[:]
    depths[:] = [lattice.dimensions] * len(depths)
    least = {1 << slot: slot for slot in range(terms + sums)}
    for wanted in sorted(set(endings.values()), key=int.bit_count):
        subsets = [known for known in least if not known & ~wanted]
        parts = []
        missing = wanted
        while missing:
            parts.append(max(subsets, key=lambda known: (known & missing).bit_count()))
            missing &= ~parts[-1]
        while len(parts) > 1:
            a = parts.pop()
            b = parts.pop()
            least[a | b] = step(least[a], least[b])
            parts.insert(0, a | b)
    assert terms + len(steps) <= SLOTS

    # Shallow steps go first, so that none waits for the one before it.
    order = np.argsort(depths_of_sums + depths[terms + sums :], kind="stable")
    answers = [(start, least[ends]) for start, ends in endings.items()]
    pairs = np.argsort(order)[np.concatenate([np.array(steps)[order[terms:] - terms], answers])]
    return Circuit((4 * pairs).astype(np.uint16).tobytes(), sums, len(steps) - sums)
