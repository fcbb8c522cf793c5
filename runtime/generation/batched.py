"""Continues many prompts side by side, a layer at a time, so that each step reads each weight once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
import psutil

from ggufsmith.core.memory import available_memory
from ggufsmith.core.model import Floats, Model
from ggufsmith.core.progress import Advance, progress
from ggufsmith.core.threads import parallel_map, slices
from ggufsmith.runtime.architectures import network_for
from ggufsmith.runtime.backends import cpu
from ggufsmith.runtime.backends.choice import HOST_BACKEND
from ggufsmith.runtime.backends.operations import Backend, Precision
from ggufsmith.runtime.backends.sequences import Cache, Sequences
from ggufsmith.runtime.generation.sampling import Sampler, Sampling
from ggufsmith.runtime.modules.batch import Batch
from ggufsmith.runtime.modules.linear import Linear
from ggufsmith.runtime.network import Network
from ggufsmith.runtime.passes.costs import Costs
from ggufsmith.runtime.passes.layers import batch_tokens, drive, run_layer
from ggufsmith.runtime.passes.logits import Output
from ggufsmith.runtime.passes.sequences import groups_of
from ggufsmith.runtime.passes.weights import HELD_WEIGHTS, Weights

_MOST_ROWS = 512  # more would make no step cheaper for each token
_CACHE_SHARE = 0.4  # of the free memory
_WEIGHT_SHARE = 0.35  # of it, for layers that stay packed from step to step
_DEVICE_SHARE = 0.8  # of a GPU's, which holds no cache
_SPARSE = 4  # times its active weights

# The operations that mix a sequence's tokens, and how many of their first arguments have a row for each token.
_MIXERS = {"attend": 3, "convolve": 1, "delta_rule": 5, "wkv": 4}


@dataclass
class _Row:
    tokens: list[int]  # the prompt, and what has been written
    sampler: Sampler
    cache: Cache
    cached: int = 0  # how many of the tokens

    @property
    def segment(self) -> tuple[int, int]:
        return len(self.tokens) - self.cached, self.cached


class _SideBySide:
    """A back end for rows that each follow a cache of their own. Only the mixers take them apart."""

    def __init__(self, rows: Sequence[_Row]) -> None:
        ends = np.cumsum([row.segment[0] for row in rows]).tolist()
        self._parts = [
            (slice(end - row.segment[0], end), Sequences.of([row.segment], row.cache))
            for row, end in zip(rows, ends, strict=True)
        ]
        self._ops = HOST_BACKEND.get()

    def __getattr__(self, operation: str) -> Any:
        return partial(self._mix, operation) if operation in _MIXERS else getattr(self._ops, operation)

    def _mix(self, operation: str, *arguments: Any) -> Floats:
        *given, _, name = arguments
        arrays = given[: _MIXERS[operation]]
        settings = given[_MIXERS[operation] :]

        def mix_one(part: tuple[slice, Sequences]) -> Floats:
            rows, over = part
            return cast(Floats, getattr(cpu, operation)(*(array[rows] for array in arrays), *settings, over, name))

        return np.concatenate(parallel_map(mix_one, self._parts))


class _Stepper:
    """Takes rows' new tokens through the network."""

    def __init__(self, network: Network, precision: Precision) -> None:
        ops = HOST_BACKEND.get()
        memory = ops.free_memory() * (_WEIGHT_SHARE if ops is cpu else _DEVICE_SHARE)
        memory -= 2 * network.n_vocab * network.width
        self._network = network
        self._precision = precision
        self._head = Output(network.head, Precision.FINE, is_held=memory > 0)
        self._held: list[Weights] = []  # of the first layers
        for layer in network.layers:
            weights = sum(linear.weight.size for linear in layer.all_of(Linear))
            memory -= weights * (1 if ops is cpu and precision == Precision.ROUGH else 2)
            if memory < 0 or weights > HELD_WEIGHTS:
                break
            self._held.append(Weights(layer.matrices(), ops, precision))

    def logits(self, rows: list[_Row]) -> Floats:
        """After each row's last token."""
        network = self._network
        groups = groups_of(rows, lambda row: row.segment[0], max(batch_tokens(network), len(rows)))
        batches = list(map(self._batch, groups))
        for layer, weights in zip(network.layers, self._held, strict=False):
            drive([layer.forward(batch) for batch in batches], weights, lambda _: None)
        for layer in network.layers[len(self._held) :]:
            run_layer(layer, batches, lambda _: None, precision=self._precision)
        states = np.concatenate([network.head.states(batch) for batch in batches])
        logits = self._head(states[np.cumsum([row.segment[0] for row in rows]) - 1])
        for row in rows:
            row.cached = len(row.tokens)
        return network.finite(logits)

    def _batch(self, rows: list[_Row]) -> Batch:
        ids = [token for row in rows for token in row.tokens[row.cached :]]
        over = Sequences.of((row.segment for row in rows), rows[0].cache)
        return self._network.embed(cast(Backend, _SideBySide(rows)), np.array([ids]), over)


def is_bound_by_disk(model: Model) -> bool:
    """Whether reading it for each step would take far longer than running it on a whole text.

    So it is for a sparse model that the memory cannot hold, and for a streamed one whose layers cannot stay packed.
    """
    size = sum(tensor.nbytes for tensor in model.tensors.values())
    memory = psutil.virtual_memory().total
    if model.is_streamed:
        return size > _WEIGHT_SHARE * memory
    costs = Costs.of(model)
    return size > memory and costs.all_weights > _SPARSE * costs.active_weights


def continuations(
    model: Model,
    prompts: Sequence[Sequence[int]],
    count: int,
    sampling: Sampling,
    ends: Callable[[int], bool],
    precision: Precision = Precision.FINE,
) -> list[list[int]]:
    """For each prompt, `count` tokens, or up to the first that `ends` it.

    Each is seeded by its place, and does not depend on those that go with it, so memory and threads change nothing.
    """
    longest = max(map(len, prompts)) + count
    network = network_for(model, longest)
    memory = available_memory()
    stepper = _Stepper(network, precision)
    positions = sum(map(len, prompts)) / len(prompts) + count
    row_bytes = 4 * sum(positions * (f.cached + f.repeated) + f.state for f in network.footprints)
    waves = -(-len(prompts) // max(1, min(_MOST_ROWS, int(_CACHE_SHARE * memory / row_bytes))))

    def row(index: int) -> _Row:
        prompt = prompts[index]
        return _Row(list(prompt), Sampler(replace(sampling, seed=index)), Cache(len(prompt) + count))

    written = []
    with progress("generate", len(prompts) * count) as advance, HOST_BACKEND.get().lowered_precision():
        for wave in slices(len(prompts), -(-len(prompts) // waves)):
            rows = [row(index) for index in range(wave.start, wave.stop)]
            _extend(stepper, rows, count, ends, advance)
            written += [row.tokens[len(prompt) :] for row, prompt in zip(rows, prompts[wave], strict=True)]
    return written


def _extend(stepper: _Stepper, rows: list[_Row], count: int, ends: Callable[[int], bool], advance: Advance) -> None:
    def pick(row_and_logits: tuple[_Row, Floats]) -> None:
        row, logits = row_and_logits
        row.tokens.append(row.sampler.pick(logits, row.tokens))

    running = rows
    for _ in range(count):
        if running:
            parallel_map(pick, zip(running, stepper.logits(running), strict=True))
        running = [row for row in running if not ends(row.tokens[-1])]
        advance(len(rows))
