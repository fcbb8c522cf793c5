from ggufsmith.core.errors import InputError
from ggufsmith.core.files import StrPath
from ggufsmith.core.threads import use_threads
from ggufsmith.pipeline.output import ModelFile, Output
from ggufsmith.source import open_gguf


def split(
    file: StrPath,
    output: StrPath,
    *,
    split_max_size: int | str | None = None,
    split_max_tensors: int | None = None,
    threads: int | None = None,
) -> ModelFile:
    """Write a GGUF model as llama.cpp's shards, named after `output`. One within the limits stays one file."""
    if split_max_size is None and split_max_tensors is None:
        raise InputError("give the most bytes or the most tensors that a shard may hold")
    model = open_gguf(file)
    with use_threads(threads):
        return Output.of(output, split_max_size, split_max_tensors).save(model, model.files, "split")
