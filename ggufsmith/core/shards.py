"""A model in several files, named and marked as llama.cpp expects."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ggufsmith.core.errors import InputError
from ggufsmith.core.gguf_format import alignment_of, padded
from ggufsmith.core.model import Model, Tensor, Value
from ggufsmith.core.reader import read_gguf
from ggufsmith.core.writer import file_size

SHARD_ENDING = re.compile(r"-\d{5}-of-\d{5}$")  # of a file's stem
_MOST_SHARDS = (1 << 16) - 1
_NUMBER = "split.no"
_COUNT = "split.count"
_TENSORS = "split.tensors.count"


@dataclass(frozen=True)
class ShardLimit:
    """A tensor is never cut, so one that is larger than the limit gets a shard of its own."""

    bytes: int | None = None
    tensors: int | None = None

    def allows(self, size: int, tensors: int) -> bool:
        return (self.bytes is None or size <= self.bytes) and (self.tensors is None or tensors <= self.tensors)


def sharded(model: Model, path: Path, limit: ShardLimit) -> dict[Path, Model]:
    """The files to write. A model within the limit is one plain file."""
    if limit == ShardLimit() or limit.allows(file_size(model), len(model.tensors)):
        return {path: model}
    alignment = alignment_of(model)

    def shard(number: int, count: int, tensors: dict[str, Tensor]) -> Model:
        keys = {key: value for key, value in model.metadata.items() if not number or key == "general.alignment"}
        keys |= {_NUMBER: np.uint16(number), _COUNT: np.uint16(count), _TENSORS: np.int32(len(model.tensors))}
        return replace(model, metadata=keys, tensors=tensors)

    groups = [dict[str, Tensor]()]
    size = file_size(shard(0, 0, {})) + alignment
    for name, tensor in model.tensors.items():
        extra = padded(tensor.nbytes, alignment) + len(name.encode(errors="replace")) + 24 + 8 * len(tensor.shape)
        if (groups[-1] or len(groups) == 1) and not limit.allows(size + extra, len(groups[-1]) + 1):
            groups.append({})
            size = file_size(shard(1, 0, {})) + alignment
        groups[-1][name] = tensor
        size += extra
    if len(groups) > _MOST_SHARDS:
        raise InputError(f"{path}: that limit needs {len(groups)} shards, and llama.cpp reads {_MOST_SHARDS}")
    prefix = SHARD_ENDING.sub("", path.stem) if path.suffix.lower() == ".gguf" else path.name
    return {_shard_path(path, prefix, i, len(groups)): shard(i, len(groups), group) for i, group in enumerate(groups)}


def read_model(path: Path) -> Model:
    """A whole model, from a plain file or from any one of its shards."""
    given = read_gguf(path)
    if (count := _number(given, _COUNT)) <= 1:
        return replace(given, metadata=_unmarked(given))
    prefix = SHARD_ENDING.sub("", path.stem)
    if path != _shard_path(path, prefix, _number(given, _NUMBER), count):
        raise InputError(f"{path}: one of {count} shards, which must keep names like NAME-00001-of-{count:05}.gguf")
    shards = list[Model]()
    tensors = dict[str, Tensor]()
    for number in range(count):
        shards.append(shard := read_gguf(_shard_path(path, prefix, number, count)))
        marks = [_number(shard, key) for key in (_NUMBER, _COUNT, _TENSORS)]
        if marks != [number, count, _number(given, _TENSORS)] or tensors.keys() & shard.tensors.keys():
            raise InputError(f"{shard.source}: not shard {number + 1} of the same model as {path.name}")
        tensors |= shard.tensors
    if len(tensors) != _number(given, _TENSORS):
        raise InputError(f"{path}: the shards hold {len(tensors)} tensors, not {_number(given, _TENSORS)}")
    return Model(_unmarked(shards[0]), tensors, str(path), tuple(shard.files[0] for shard in shards))


def _shard_path(beside: Path, prefix: str, number: int, count: int) -> Path:
    return beside.with_name(f"{prefix}-{number + 1:05}-of-{count:05}.gguf")


def _number(model: Model, key: str) -> int:
    if not isinstance(value := model.metadata.get(key, 0), int | np.integer):
        raise InputError(f"{model.source}: the key {key} is not a whole number")
    return int(value)


def _unmarked(model: Model) -> dict[str, Value]:
    return {key: value for key, value in model.metadata.items() if key not in (_NUMBER, _COUNT, _TENSORS)}
