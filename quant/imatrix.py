"""The importance matrix: how strongly calibration text drove each column of each weight."""

import logging
from dataclasses import dataclass

import numpy as np

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Floats, Model, Tensor, Type, Value
from ggufsmith.quant.presets import is_quantizable

log = logging.getLogger(__name__)

_SUMS, _COUNTS = ".in_sum2", ".counts"


@dataclass(frozen=True)
class Entry:
    sums: Floats  # (experts, columns): sums of squared inputs
    counts: Floats  # (experts,): tokens that each expert saw


@dataclass(frozen=True)
class Imatrix:
    entries: dict[str, Entry]
    datasets: list[str]
    chunk_count: int
    chunk_size: int
    source: str = "imatrix"

    def importance(self, name: str) -> Floats | None:
        """(experts, columns) mean squares. An expert that saw no token weighs its columns alike."""
        if (entry := self.entries.get(name)) is None:
            return None
        counts = entry.counts[:, None]
        return np.divide(entry.sums, counts, out=np.ones_like(entry.sums), where=counts > 0)

    def check_against(self, model: Model) -> None:
        """Refuse another model's imatrix, and report gaps."""
        for name, entry in self.entries.items():
            tensor = model.tensors.get(name)
            if (tensor is None and name == "output.weight") or " " in name:  # llama-imatrix names views too
                continue
            if tensor is None or entry.sums.shape != (tensor.matrices, tensor.columns):
                problem = "has no" if tensor is None else "has another shape of"
                raise InputError(f"{self.source}: made for another model: {model.source} {problem} {name}")
        missing = [
            name
            for name, tensor in model.tensors.items()
            if name.startswith("blk.") and is_quantizable(name, tensor) and name not in self.entries
        ]
        if missing:
            log.warning("%s lacks %d tensors, such as %s: their columns count alike",
                        self.source, len(missing), missing[0])  # fmt: skip
        if idle := sum(int((entry.counts == 0).sum()) for entry in self.entries.values()):
            log.warning("%s: %d expert matrices saw no token: their columns count alike", self.source, idle)

    def provenance(self) -> dict[str, Value]:
        return provenance_keys(self.source, self.datasets, len(self.entries), self.chunk_count)

    def to_model(self) -> Model:
        """The GGUF form, which llama-quantize reads."""
        tensors = {}
        for name, entry in sorted(self.entries.items()):
            tensors[name + _SUMS] = Tensor.from_floats(entry.sums)
            tensors[name + _COUNTS] = Tensor.from_floats(entry.counts[:, None])
        metadata: dict[str, Value] = {
            "general.type": "imatrix",
            "imatrix.datasets": self.datasets,
            "imatrix.chunk_count": self.chunk_count,
            "imatrix.chunk_size": self.chunk_size,
        }
        return Model(metadata, tensors)

    @staticmethod
    def from_model(model: Model) -> "Imatrix":
        names = [name.removesuffix(_SUMS) for name in model.tensors if name.endswith(_SUMS)]
        if not names:
            raise InputError(f"{model.source}: not an imatrix file")
        return Imatrix(
            {name: _read_entry(model, name) for name in names},
            model.get("imatrix.datasets", list, []),
            model.get("imatrix.chunk_count", int),
            model.get("imatrix.chunk_size", int),
            model.source,
        )


def provenance_keys(file: str, datasets: list[str], entries: int, chunks: int) -> dict[str, Value]:
    """The keys that llama-quantize writes, with names in place of paths."""
    return {
        "quantize.imatrix.file": _file_name(file),
        "quantize.imatrix.dataset": ", ".join(map(_file_name, datasets)),
        "quantize.imatrix.entries_count": entries,
        "quantize.imatrix.chunks_count": chunks,
    }


def _read_entry(model: Model, name: str) -> Entry:
    sums, counts = model.tensors[name + _SUMS], model.tensors.get(name + _COUNTS)
    if counts is None or counts.size != sums.rows or {sums.type, counts.type} != {Type.F32}:
        raise InputError(f"{model.source}: the sums and counts of {name} do not match")
    entry = Entry(sums.read_all().view(np.float32), counts.read_all().view(np.float32).ravel())
    if not all(((values >= 0) & np.isfinite(values)).all() for values in (entry.sums, entry.counts)):
        raise InputError(f"{model.source}: the entry for {name} holds NaN, infinite or negative values")
    return entry


def _file_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]
