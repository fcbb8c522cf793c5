"""Runs sequences of many lengths, packed side by side into batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ggufsmith.core.model import Floats
from ggufsmith.core.progress import Advance
from ggufsmith.core.threads import Item, thread_count
from ggufsmith.runtime.backends.choice import BACKEND
from ggufsmith.runtime.backends.sequences import Sequences
from ggufsmith.runtime.modules.batch import Batch
from ggufsmith.runtime.network import Network
from ggufsmith.runtime.passes.layers import PASS_TOKENS, batch_tokens, states_after


@dataclass(frozen=True)
class Tree:
    """Sequences that start alike, and run their trunk only once."""

    trunk: Sequence[int]
    branches: Sequence[Sequence[int]] = ()
    types: Sequence[int] = ()  # of the tokens, if they are not all 0

    @property
    def tokens(self) -> list[int]:
        return [token for part in (self.trunk, *self.branches) for token in part]

    @property
    def segments(self) -> list[tuple[int, int]]:
        return [(len(self.trunk), 0), *((len(branch), len(self.trunk)) for branch in self.branches if branch)]


def passes_of(network: Network, trees: Sequence[Tree], advance: Advance) -> Iterator[list[Floats]]:
    """The trees' final states, a pass at a time. Advances by one for each token in each layer."""
    size = batch_tokens(network)
    for part in groups_of(trees, _length, max(PASS_TOKENS, size * thread_count())):
        groups = list(groups_of(part, _length, size))
        states = states_after(network, [_batch(network, group) for group in groups], advance)
        ends = [np.cumsum([len(tree.tokens) for tree in group[:-1]], dtype=int) for group in groups]
        yield [own for packed, cuts in zip(states, ends, strict=True) for own in np.split(packed, cuts)]


def _batch(network: Network, trees: list[Tree]) -> Batch:
    ids = np.array([[token for tree in trees for token in tree.tokens]])
    types = np.concatenate([tree.types or [0] * len(tree.tokens) for tree in trees])
    over = Sequences.of(segment for tree in trees for segment in tree.segments)
    return network.embed(BACKEND.get(), ids, over, types)


def groups_of(items: Sequence[Item], tokens_in: Callable[[Item], int], most: int) -> Iterator[list[Item]]:
    """Runs of items with at most so many tokens, or one item that has more."""
    group = list[Item]()
    size = 0
    for item in items:
        if group and size + tokens_in(item) > most:
            yield group
            group = []
            size = 0
        group.append(item)
        size += tokens_in(item)
    if group:
        yield group


def _length(tree: Tree) -> int:
    return len(tree.tokens)
