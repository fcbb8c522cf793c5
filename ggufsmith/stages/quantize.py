from pathlib import Path

from ggufsmith.core.errors import InputError
from ggufsmith.core.files import StrPath, check_output
from ggufsmith.core.reader import read_gguf
from ggufsmith.core.threads import use_threads
from ggufsmith.quant.imatrix import Imatrix
from ggufsmith.quant.presets import find_preset, plan_types
from ggufsmith.quant.tensors import with_types
from ggufsmith.runtime.importance import collect_imatrix
from ggufsmith.stages.output import ModelFile, save
from ggufsmith.stages.source import CALIBRATION_TEXT, chunks_for, open_source, weights_of


def quantize(
    model: StrPath,
    preset: str,
    output: StrPath,
    *,
    imatrix: StrPath | None = None,
    text_file: StrPath | None = None,
    chunks: int | None = None,
    context: int | None = None,
    threads: int | None = None,
) -> ModelFile:
    """Write one quantized file, guided by `imatrix`, or by calibration if a text or chunk count is given."""
    chosen, path, calibrates = find_preset(preset), Path(output), text_file is not None or chunks is not None
    if imatrix is not None and calibrates:
        raise InputError("give either an imatrix or a calibration text, not both")
    with use_threads(threads):
        source, text = weights_of(open_source(model), full_precision=True), Path(text_file or CALIBRATION_TEXT)
        check_output(path, [*source.files, Path(imatrix or text)])
        importance = None
        if imatrix is not None:
            importance = Imatrix.from_model(read_gguf(Path(imatrix)))
            importance.check_against(source)
        elif calibrates:
            importance = collect_imatrix(source, chunks_for(source, text, context, chunks), text.name)
        quantized = with_types(source, plan_types(source, chosen, bool(importance)), chosen.file_type, importance)
        save(quantized, path, chosen.name)
    return ModelFile.describe(quantized, path, chosen.name)
