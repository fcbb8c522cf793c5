"""The merge loop that byte-level BPE and SentencePiece share."""

import heapq
from collections.abc import Callable, Sequence

# Lower merges first, and the leftmost of equals. None: these two never merge.
Priority = Callable[[str, str], float | None]


def listed_order(merges: Sequence[str]) -> Priority:
    """Each merge is its two halves with a space between them. One that is listed twice has its first place."""
    ranks = dict(zip(reversed(merges), range(len(merges), 0, -1), strict=True))
    return lambda left, right: ranks.get(f"{left} {right}")


def merge(word: str, priority: Priority) -> list[str]:
    """Join neighbouring symbols, starting from single characters, until no pair merges."""
    count = len(word)
    symbols = list(word)  # each at the index of its first character; "" once it is absorbed
    before = list(range(-1, count - 1))
    queue: list[tuple[float, int, int]] = []

    def offer(left: int) -> None:
        right = left + len(symbols[left])
        if right < count and (rank := priority(symbols[left], symbols[right])) is not None:
            heapq.heappush(queue, (rank, left, right + len(symbols[right])))

    for index in range(count - 1):
        offer(index)
    while queue:
        _, left, end = heapq.heappop(queue)
        right = left + len(symbols[left])
        if left == right or right >= end or right + len(symbols[right]) != end:
            continue  # one of the two has changed since
        symbols[left] = word[left:end]
        symbols[right] = ""
        if end < count:
            before[end] = left
        if left:
            offer(before[left])
        offer(left)
    return [symbol for symbol in symbols if symbol]
