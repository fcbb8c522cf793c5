from ggufsmith.core.errors import InputError
from ggufsmith.core.files import StrPath
from ggufsmith.core.threads import use_threads
from ggufsmith.pipeline.output import ModelFile, Output
from ggufsmith.quant.formats.codec import FLOAT_TYPES
from ggufsmith.quant.planning.presets import PRESETS, lossless, plan_types
from ggufsmith.quant.tensors import with_types
from ggufsmith.source import AnyModel, open_source, weights_of


def convert(
    model: AnyModel,
    output: StrPath,
    type: str | None = None,
    *,
    split_max_size: int | str | None = None,
    adapter_base: StrPath | None = None,
    mtp: bool | None = None,
    stream: bool = False,
    threads: int | None = None,
) -> ModelFile:
    """Write a GGUF file in `type`: BF16, F16 or F32. By default each matrix keeps its own, and loses nothing."""
    if type is not None and type.upper() not in (choices := [t.name for t in FLOAT_TYPES]):
        raise InputError(f"convert writes {', '.join(choices)}, not {type!r}; use quantize for other types")
    target = Output.of(output, split_max_size)
    with use_threads(threads):
        source = weights_of(open_source(model, adapter_base, mtp, stream=stream))
        preset, plan = lossless(source)
        if type is not None:
            preset = PRESETS[type.upper()]
            plan = plan_types(source, preset, imatrix=False)
        return target.save(with_types(source, plan, preset.keys), source.files, "convert")
