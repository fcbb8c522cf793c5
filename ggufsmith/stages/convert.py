from collections import Counter
from pathlib import Path

from ggufsmith.core.errors import InputError
from ggufsmith.core.files import StrPath, check_output
from ggufsmith.core.model import Model, Type
from ggufsmith.core.threads import use_threads
from ggufsmith.quant.codec import FLOAT_TYPES
from ggufsmith.quant.presets import PRESETS, Plan, Preset, is_quantizable, plan_types
from ggufsmith.quant.tensors import with_types
from ggufsmith.source import open_source, weights_of
from ggufsmith.stages.output import ModelFile, save


def convert(
    model: StrPath,
    output: StrPath,
    type: str | None = None,
    *,
    adapter_base: StrPath | None = None,
    threads: int | None = None,
) -> ModelFile:
    """Write a GGUF file in `type`: BF16, F16 or F32. By default each matrix keeps its own, and loses nothing."""
    if type is not None and type.upper() not in (choices := [t.name for t in FLOAT_TYPES]):
        raise InputError(f"convert writes {', '.join(choices)}, not {type!r}; use quantize for other types")
    with use_threads(threads):
        source, path = weights_of(open_source(model, adapter_base)), Path(output)
        check_output(path, source.files)
        preset, plan = lossless(source)
        if type is not None:
            preset = PRESETS[type.upper()]
            plan = plan_types(source, preset, imatrix=False)
        converted = with_types(source, plan, preset.keys)
        save(converted, path, "convert")
    return ModelFile.describe(converted, path, preset.name)


def lossless(model: Model) -> tuple[Preset, Plan]:
    """The types that change no value, and the preset named after the commonest."""
    plan, sizes = {}, Counter[Type]()
    for name, tensor in model.tensors.items():
        plan[name] = tensor.type if tensor.type in FLOAT_TYPES and is_quantizable(name, tensor) else Type.F32
        sizes[plan[name]] += tensor.size
    return PRESETS[sizes.most_common(1)[0][0].name], plan
