"""HellaSwag, with the tasks and the scores that llama-perplexity would take."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ggufsmith.core.errors import InputError
from ggufsmith.core.files import read_text
from ggufsmith.core.model import Floats, Ints, Model
from ggufsmith.core.progress import progress
from ggufsmith.core.threads import parallel_map, slices
from ggufsmith.runtime.architectures import network_for
from ggufsmith.runtime.backends.cpu.matrix import TOKEN_BLOCK
from ggufsmith.runtime.backends.cpu.scores import log_softmax
from ggufsmith.runtime.passes.logits import Output
from ggufsmith.runtime.passes.sequences import Tree, passes_of
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer

_Z = 1.959963985  # of a 95% interval


@dataclass(frozen=True)
class HellaSwag:
    hellaswag: float  # the share of tasks whose likeliest ending, per token, is the right one
    hellaswag_low: float  # Wilson's 95% interval
    hellaswag_high: float
    correct: int
    tasks: int

    @staticmethod
    def of(correct: int, tasks: int) -> "HellaSwag":
        share = correct / tasks
        prior = _Z**2 / tasks
        centre = share + prior / 2
        reach = math.sqrt(prior * share * (1 - share) + prior**2 / 4)
        return HellaSwag(share, (centre - reach) / (1 + prior), (centre + reach) / (1 + prior), correct, tasks)

    @property
    def loss(self) -> float:
        return -self.hellaswag

    def cells(self) -> dict[str, str]:
        return {
            "HellaSwag": f"{self.hellaswag:.2%}",
            "95% interval": f"{self.hellaswag_low:.2%} to {self.hellaswag_high:.2%}",
        }

    def __str__(self) -> str:
        share, interval = self.cells().values()
        return f"HellaSwag  {share} ({self.correct} of {self.tasks} tasks; 95% interval {interval})"


@dataclass(frozen=True)
class Task:
    texts: list[str]  # the context with each ending
    answer: int


def read_tasks(path: Path, count: int) -> list[Task]:
    """Six lines each: the context, the index of the right ending, and four endings."""
    lines = read_text(path).rstrip("\n").split("\n")
    if count < 1:
        raise InputError(f"the number of tasks must be at least 1, not {count}")
    if len(lines) % 6 or any(line.strip() not in ("0", "1", "2", "3") for line in lines[1::6]):
        raise InputError(
            f"{path}: not HellaSwag tasks of six lines: a context, an answer from 0 to 3, and four endings"
        )
    starts = list(range(0, len(lines), 6))
    twister = np.random.RandomState(1)
    tasks = list[Task]()
    while starts and len(tasks) < count:
        # How GCC's library draws an index from the Mersenne twister.
        index, rest = divmod(int(twister.randint(1 << 32, dtype=np.uint32)) * len(starts), 1 << 32)
        if rest >= (1 << 32) % len(starts):
            context, answer, *endings = lines[(start := starts.pop(index)) : start + 6]
            tasks.append(Task([f"{context} {ending}" for ending in endings], int(answer)))
    return tasks


def score_tasks(model: Model, tasks: list[Task]) -> HellaSwag:
    tokenizer = Tokenizer(model)
    sequences = [[tokenizer.encode(text, parse_special=False) for text in task.texts] for task in tasks]
    network = network_for(model, max(len(ids) for task in sequences for ids in task))
    if not network.head.output or min(map(_shared, sequences)) < 1:
        raise InputError(f"{model.source}: HellaSwag needs a decoder, and tasks with a context")
    plans = [_plan(task) for task in sequences]
    head = Output(network.head)
    scores = list[Floats]()
    waiting = iter(plans)
    with progress("evaluate", sum(len(tree.tokens) for tree, _, _ in plans) * len(network.layers)) as advance:
        for states in passes_of(network, [tree for tree, _, _ in plans], advance):
            scores += _log_probs(
                head, [(x[rows], targets) for x, (_, rows, targets) in zip(states, waiting, strict=False)]
            )
    ends = np.cumsum([len(ids) - _shared(task) for task in sequences for ids in task])
    means = np.array([part.mean() for part in np.split(np.concatenate(scores), ends[:-1])]).reshape(-1, 4)
    if not np.isfinite(means).all():
        raise InputError(f"{model.source}: the activations overflow")
    return HellaSwag.of(int((means.argmax(axis=1) == [task.answer for task in tasks]).sum()), len(tasks))


def _shared(task: list[list[int]]) -> int:
    """How many tokens the sequences start with, leaving each at least one of its own."""
    most = min(map(len, task)) - 1
    return next((index for index in range(most) if len({ids[index] for ids in task}) > 1), most)


def _plan(task: list[list[int]]) -> tuple[Tree, list[int], list[int]]:
    """A tree, with the rows that predict its endings' tokens, and those tokens. No last token needs to run."""
    shared = _shared(task)
    tree = Tree(task[0][:shared], [ids[shared:-1] for ids in task])
    rows = list[int]()
    row = shared
    for branch in tree.branches:
        rows += [shared - 1, *range(row, row := row + len(branch))]
    return tree, rows, [token for ids in task for token in ids[shared:]]


def _log_probs(head: Callable[[Floats], Floats], parts: list[tuple[Floats, list[int]]]) -> list[Floats]:
    def score(states: Floats, targets: Ints, rows: slice) -> Floats:
        return log_softmax(head(states[rows]))[np.arange(rows.stop - rows.start), targets[rows]]

    states = np.concatenate([x for x, _ in parts])
    targets = np.concatenate([ids for _, ids in parts])
    return parallel_map(partial(score, states, targets), slices(len(states), TOKEN_BLOCK))
