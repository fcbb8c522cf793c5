from collections.abc import Sequence
from functools import reduce
from pathlib import Path

from ggufsmith.core.files import StrPath
from ggufsmith.core.staging import workspace
from ggufsmith.data import CALIBRATION_TEXT
from ggufsmith.pipeline.job import job_fingerprint
from ggufsmith.pipeline.machine import use_machine
from ggufsmith.pipeline.output import ImatrixFile, ImatrixOutput, listed
from ggufsmith.pipeline.saved import Saved
from ggufsmith.quant.rounding.imatrix import Imatrix
from ggufsmith.quant.rounding.imatrix_files import read_imatrix
from ggufsmith.source import AnyModel, calibration_chunks, open_source, weights_of


def imatrix(
    model: AnyModel,
    output: StrPath,
    text_file: StrPath | None = None,
    *,
    chunks: int | None = None,
    context: int | None = None,
    parse_special: bool = False,
    in_files: StrPath | Sequence[StrPath] = (),
    output_format: str | None = None,
    adapter_base: StrPath | None = None,
    mtp: bool | None = None,
    stream: bool = False,
    device: str = "cpu",
    threads: int | None = None,
) -> ImatrixFile:
    """Write an importance matrix, from the bundled text by default, added to any `in_files`.

    Progress is saved as it goes, and the same call after an interruption goes on from there.
    """
    with use_machine(threads, device):
        source = weights_of(open_source(model, adapter_base, mtp, stream=stream))
        text = Path(text_file or CALIBRATION_TEXT)
        others = list(map(Path, listed(in_files)))
        target = ImatrixOutput.of(output, output_format, [*source.files, text, *others])
        earlier = [read_imatrix(path).fitted_to(source) for path in others]
        ids = calibration_chunks(source, text, context, chunks, parse_special)
        with workspace(target.path, job_fingerprint(source, ids, device, mtp)) as folder:
            collected = Saved(folder).imatrix(source, ids, text.name)
            return target.write(reduce(Imatrix.merged, earlier, collected), folder / ".draft")
