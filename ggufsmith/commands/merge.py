from collections.abc import Sequence
from functools import reduce
from pathlib import Path

from ggufsmith.core.errors import InputError
from ggufsmith.core.files import StrPath
from ggufsmith.core.shards import read_model
from ggufsmith.core.threads import use_threads
from ggufsmith.pipeline.output import ImatrixFile, ImatrixOutput, ModelFile, Output, listed
from ggufsmith.quant.rounding.imatrix import Imatrix
from ggufsmith.quant.rounding.imatrix_files import is_imatrix, read_imatrix


def merge(
    files: StrPath | Sequence[StrPath],
    output: StrPath,
    *,
    output_format: str | None = None,
    threads: int | None = None,
) -> ModelFile | ImatrixFile:
    """Join a model's shards, given any of them, or add imatrix files together."""
    if not (paths := list(map(Path, listed(files)))):
        raise InputError("give a shard, or imatrix files")
    with use_threads(threads):
        if is_imatrix(paths[0]):
            target = ImatrixOutput.of(output, output_format, paths)
            return target.save(reduce(Imatrix.merged, map(read_imatrix, paths)))
        model = read_model(paths[0])
        if others := [path for path in paths if not (path.exists() and any(map(path.samefile, model.files)))]:
            raise InputError(f"{others[0]}: not a shard of {paths[0]}")
        return Output.of(output).save(model, model.files, "merge")
