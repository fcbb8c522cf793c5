"""The importance matrix: how strongly calibration text drove each column of each weight."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Floats, Model, Value, layer_of
from ggufsmith.quant.planning.roles import is_quantizable

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    sums: Floats  # (experts, columns): sums of squared inputs
    counts: Floats  # (experts,): tokens that each expert saw

    @property
    def means(self) -> Floats:
        """An expert that saw no token weighs its columns alike."""
        counts = self.counts[:, None]
        return np.divide(self.sums, counts, out=np.ones_like(self.sums), where=counts > 0)

    def shaped(self, shape: tuple[int, ...]) -> "Entry | None":
        """The older file format stores all experts as one row."""
        if self.sums.shape == shape:
            return self
        if self.sums.shape == (1, shape[0] * shape[1]):
            return Entry(self.sums.reshape(shape), self.counts.repeat(shape[0]))
        return None


@dataclass(frozen=True)
class Imatrix:
    entries: dict[str, Entry]
    datasets: list[str]
    chunk_count: int
    chunk_size: int
    source: str = "imatrix"

    def importance(self, name: str) -> Floats | None:
        """(experts, columns) mean squares."""
        return self.entries[name].means if name in self.entries else None

    def fitted_to(self, model: Model) -> "Imatrix":
        """Its entries in the model's shapes. Another model's imatrix is refused, and gaps are reported."""
        entries = {}
        predictors = {layer_of(name) for name in self.entries if ".nextn." in name and name not in model.tensors}
        for name, entry in self.entries.items():
            tensor = model.tensors.get(name)
            if (
                tensor is None and (name == "output.weight" or layer_of(name) in predictors)
            ) or " " in name:  # llama-imatrix names views too
                continue
            if tensor is None or (shaped := entry.shaped((tensor.matrices, tensor.columns))) is None:
                problem = "has no" if tensor is None else "has another shape of"
                raise InputError(f"{self.source}: made for another model: {model.source} {problem} {name}")
            entries[name] = shaped
        missing = [
            name
            for name, tensor in model.tensors.items()
            if name.startswith("blk.") and is_quantizable(name, tensor) and name not in entries
        ]
        if missing:
            log.warning("%s lacks %d tensors, such as %s: their columns count alike",
                        self.source, len(missing), missing[0])  # fmt: skip
        if idle := sum(int((entry.counts == 0).sum()) for entry in entries.values()):
            log.warning("%s: %d expert matrices saw no token: their columns count alike", self.source, idle)
        return replace(self, entries=entries)

    def merged(self, other: "Imatrix") -> "Imatrix":
        """What both texts together would have given."""
        if self.entries and not self.entries.keys() & other.entries.keys():
            raise InputError(f"{other.source}: made for another model than {self.source}: they share no tensor")
        entries = self.entries | other.entries
        for name in self.entries.keys() & other.entries.keys():
            first, second = sorted((self.entries[name], other.entries[name]), key=lambda entry: -len(entry.counts))
            if (shaped := second.shaped(first.sums.shape)) is None:
                raise InputError(f"{other.source}: made for another model than {self.source}: {name} differs in shape")
            with np.errstate(over="ignore"):
                entries[name] = Entry(first.sums + shaped.sums, first.counts + shaped.counts)
            if not (np.isfinite(entries[name].sums).all() and np.isfinite(entries[name].counts).all()):
                raise InputError(f"{other.source}: the sums for {name} overflow")
        chunks = self.chunk_count + round(other.chunk_count * other.chunk_size / max(1, self.chunk_size))
        datasets = list(dict.fromkeys(self.datasets + other.datasets))
        return replace(self, entries=entries, datasets=datasets, chunk_count=min(chunks, (1 << 31) - 1))

    def provenance(self) -> dict[str, Value]:
        return provenance_keys(self.source, self.datasets, len(self.entries), self.chunk_count)


def provenance_keys(file: str, datasets: list[str], entries: int, chunks: int) -> dict[str, Value]:
    """The keys that llama-quantize writes, with names in place of paths."""
    return {
        "quantize.imatrix.file": file_name(file),
        "quantize.imatrix.dataset": ", ".join(map(file_name, datasets)),
        "quantize.imatrix.entries_count": entries,
        "quantize.imatrix.chunks_count": chunks,
    }


def file_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]
