"""A hub model's safetensors files, read as their tensors are needed."""

import json
from pathlib import Path

from ggufsmith.convertor.weights.files import STANDARD_NAMES, Stored, is_weights, listed_tensors, weight_files
from ggufsmith.core.errors import MALFORMED, InputError, blame
from ggufsmith.core.hub_ranges import HubStream, Streamer
from ggufsmith.core.model import Bytes, Tensor, Type, row_bytes
from ggufsmith.core.threads import parallel_map

_LONGEST_HEADER = 100_000_000  # bytes, as safetensors allows


def stream_weights(streamer: Streamer, folder: Path) -> list[dict[str, Stored]]:
    """Each file's tensors. `folder` holds the model's small files."""
    there = [name for name in streamer.names() if name.endswith(".safetensors")]
    if STANDARD_NAMES[0] in there:
        names = [STANDARD_NAMES[0]]
    elif (folder / f"{STANDARD_NAMES[0]}.index.json").exists():
        names = weight_files(folder)
    elif not (names := sorted(name for name in there if "/" not in name and is_weights(name))):
        raise InputError(f"{streamer.repo}: it has no safetensors files, and no others can be streamed")
    return parallel_map(lambda name: _tensors_in(HubStream(streamer, name)), names)


def _tensors_in(file: HubStream) -> dict[str, Stored]:
    def open_as(first: int, end: int, shape: tuple[int, ...], type: Type) -> Tensor:
        stride = row_bytes(type, shape[-1])

        def read(rows: slice) -> Bytes:
            return file.read(start + first + rows.start * stride, (rows.stop - rows.start) * stride).reshape(-1, stride)

        tensor = Tensor(shape, type, read)
        if not (min(shape) > 0 and 0 <= first == end - tensor.nbytes and start + end <= file.size):
            raise ValueError(f"a {shape} tensor does not fit the place that it is given")
        return tensor

    with blame(f"{file}: truncated, or not a safetensors file", *MALFORMED, RecursionError):
        if (start := 8 + int.from_bytes(file.read(0, 8).tobytes(), "little")) > _LONGEST_HEADER:
            raise ValueError("its header is too large")
        return listed_tensors(Path(str(file)), json.loads(file.read(8, start - 8).tobytes()), open_as)
