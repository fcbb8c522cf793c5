"""The calibration text on its way through one model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ggufsmith.core.model import Ints, Model, Tensor
from ggufsmith.quant.tensors import floats_of
from ggufsmith.runtime.architectures import network_for
from ggufsmith.runtime.backends import cpu
from ggufsmith.runtime.backends.operations import Array, Backend
from ggufsmith.runtime.modules.batch import Batch
from ggufsmith.runtime.modules.linear import Site
from ggufsmith.runtime.passes.layers import batches_of
from ggufsmith.runtime.passes.run import Run

Outputs = list[list[Array]]  # by batch, and then by matrix


@dataclass(frozen=True)
class Strand:
    """One branch of a layer, such as its attention or an expert, in every batch."""

    batches: Sequence[Batch]
    runs: Sequence[Run]

    def sites(self) -> Iterator[list[Site]]:
        """By batch. All but a last site must be answered before the next is asked for."""
        ops = self.batches[0].ops
        while sites := list(filter(None, ops.each(lambda run: run.site, self.runs))):
            is_last = sites[0].is_last
            yield sites
            if is_last or self.runs[0].is_forked:
                return


class Stream:
    def __init__(self, model: Model, ops: Backend, texts: Sequence[Ints]) -> None:
        self.network = network_for(model, max(text.shape[1] for text in texts))
        self.batches = [batch for text in texts for batch in batches_of(self.network, ops, text, predicts=True)]
        self._ops = ops
        self._looked_up = set(self.batches[0].side)
        self._runs: list[Run] = []

    def enter(self, layer: int, choices: Sequence[dict[str, Ints]]) -> None:
        for batch, shared in zip(self.batches, choices, strict=True):
            batch.choices = shared
        self._runs = [Run(self.network.calibrated[layer].forward(batch)) for batch in self.batches]

    def wave(self, most: int) -> list[Strand]:
        """The next strands that can go on side by side. There are none at the end of the layer."""
        if not any(self._ops.each(lambda run: run.site, self._runs)):
            return []
        return [Strand(self.batches, runs) for runs in zip(*(run.strands(most) for run in self._runs), strict=True)]

    def finish(self, wave: Sequence[Outputs]) -> None:
        """Answers the strands' last sites, in order."""

        def answer(index: int) -> None:
            for outputs in filter(None, wave):
                self._runs[index].send(outputs[index])

        self._ops.each(answer, range(len(self._runs)))

    def state(self) -> dict[str, Tensor]:
        """What the layers have made."""
        return {
            f"{index}/{name}": Tensor.from_floats(self._ops.get(array))
            for index, batch in enumerate(self.batches)
            for name, array in {"x": batch.x, **batch.side}.items()
            if name not in self._looked_up
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for key, saved in state.items():
            index, name = key.split("/")
            batch = self.batches[int(index)]
            if name == "x":
                batch.x[:] = self._ops.put(floats_of(saved))
            else:
                batch.side[name] = self._ops.put(cpu.copy(floats_of(saved)))
