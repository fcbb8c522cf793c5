"""One sequence in a resident model, which grows a token or a prompt at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ggufsmith.core.errors import InputError
from ggufsmith.core.memory import available_memory
from ggufsmith.core.model import Floats, Model
from ggufsmith.core.threads import slices
from ggufsmith.runtime.architectures import generates, network_for
from ggufsmith.runtime.backends import cpu
from ggufsmith.runtime.backends.choice import BACKEND
from ggufsmith.runtime.backends.cpu.helpers import Helpers
from ggufsmith.runtime.backends.cpu.replay import Program, recording
from ggufsmith.runtime.backends.cpu.resident import resident_size
from ggufsmith.runtime.backends.operations import Array
from ggufsmith.runtime.backends.sequences import Cache, Sequences
from ggufsmith.runtime.modules.batch import Batch, cell
from ggufsmith.runtime.modules.linear import Linear
from ggufsmith.runtime.passes.run import Run

_BATCH = 256  # tokens of a prompt that go through together
_SNAPSHOTS = 2  # of recurrent states, besides the empty one
_PROMPT_END = 8  # tokens that a template may rewrite in the next turn, such as the opening of its reasoning


class TooLarge(InputError):
    """Generation reads every weight for each token, so it cannot go layer by layer."""


@dataclass(frozen=True)
class _Recorded:
    program: Program
    batch: Batch
    inputs: list[Floats]  # the residual stream and the side values, as they were embedded
    states: Floats


class Session:
    """A token's logits are the same whether it comes alone, in a prompt, or after cached ones.

    Recurrent states cannot be rewound, so a copy of them is kept from near the end of the latest prompts.
    """

    def __init__(self, model: Model, context: int) -> None:
        if not generates(model):
            raise InputError(f"{model.source}: an encoder cannot generate text")
        self.context = context
        self.tokens: list[int] = []  # that the cache holds
        self._network = network = network_for(model, context)
        self._ops = BACKEND.get()
        tensors = {
            linear.name: linear.weight for step in (*network.layers, network.head) for linear in step.all_of(Linear)
        }
        footprints = network.footprints
        kept = sum(context * (f.cached + f.repeated) + (1 + _SNAPSHOTS) * f.state for f in footprints)
        if self._ops is cpu and (size := 4 * kept + resident_size(tensors.values())) > (free := available_memory()):
            cause = f"needs {size / 1e9:.1f} GB to generate with a context of {context}"
            raise TooLarge(f"{model.source}: {cause}, and {free / 1e9:.1f} GB is free")
        self._weights = dict(zip(tensors, self._ops.pack_resident(list(tensors.values())), strict=True))
        self._helpers = Helpers(self)
        self._cache = Cache(context, self._helpers.team)
        self._is_recurrent = any(footprint.state for footprint in footprints)
        self._snapshots: dict[int, dict[str, Array]] = {}  # by how many tokens the states had seen
        self._recorded: _Recorded | None = None

    def rewind(self, start: Sequence[int]) -> int:
        """Keep as much of the cache as agrees with `start`, and say how much that is."""
        pairs = enumerate(zip(self.tokens, start, strict=False))
        kept = next((index for index, (held, wanted) in pairs if held != wanted), len(start))
        if kept < len(self.tokens):
            self._cut(kept)
        return len(self.tokens)

    def extend(self, tokens: Sequence[int], check: Callable[[], None]) -> Iterator[Floats]:
        """The tokens' final states, in batches. `check` may raise to stop the work."""
        if len(self.tokens) + len(tokens) > self.context:
            raise ValueError("more tokens than the context holds")
        settled = max(0, len(tokens) - _PROMPT_END) if self._is_recurrent else 0
        yield from self._extend(tokens[:settled], check)
        if settled:
            self._snapshots = dict(list(self._snapshots.items())[1 - _SNAPSHOTS :])
            self._snapshots[len(self.tokens)] = {name: self._ops.copy(x) for name, x in self._cache.states.items()}
        yield from self._extend(tokens[settled:], check)

    def logits(self, states: Floats) -> Floats:
        head = self._network.head
        assert head.output
        product = self._weights[head.output.name]
        logits = head.logits(lambda x: self._ops.get(product(self._ops.put(x), cell(0), self._cache)), states)
        return self._network.finite(logits)

    def _cut(self, length: int) -> None:
        """To this many tokens, or to the last snapshot before that."""
        if self._is_recurrent:
            self._snapshots = {seen: states for seen, states in self._snapshots.items() if seen <= length}
            length = max(self._snapshots, default=0)
            for name, state in self._cache.states.items():
                state[...] = self._snapshots[length][name] if length else 0
        del self.tokens[length:]

    def _extend(self, tokens: Sequence[int], check: Callable[[], None]) -> Iterator[Floats]:
        for part in slices(len(tokens), _BATCH):
            check()
            ids = tokens[part]
            over = Sequences.of([(len(ids), len(self.tokens))], self._cache)
            batch = self._network.embed(self._ops, np.array([ids]), over)
            try:
                states = self._step(batch) if len(ids) == 1 and self._ops is cpu else self._run(batch, check)
            except BaseException:  # some layers' states have moved on, and others' have not
                self._cut(len(self.tokens))
                raise
            self.tokens += ids
            yield states

    def _step(self, batch: Batch) -> Floats:
        inputs = [batch.x, *batch.side.values()]
        if self._recorded is None:
            with recording() as program:
                states = self._run(batch, lambda: None)
            self._recorded = _Recorded(program, batch, inputs, states)
            return states
        self._helpers.wake()
        self._recorded.batch.seek(len(self.tokens))
        for recorded, given in zip(self._recorded.inputs, inputs, strict=True):
            recorded[:] = given
        for kernel in self._recorded.program:
            kernel()
        return self._recorded.states

    def _run(self, batch: Batch, check: Callable[[], None]) -> Floats:
        for layer in self._network.layers:
            check()
            run = Run(layer.forward(batch))
            while site := run.site:
                self._helpers.wake()
                run.send([self._weights[name](site.inputs, site.route.index, self._cache) for name in site.names])
        return self._ops.get(self._network.head.states(batch))
