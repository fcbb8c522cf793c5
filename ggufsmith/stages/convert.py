from collections import Counter

from ggufsmith.core.errors import InputError
from ggufsmith.core.files import StrPath
from ggufsmith.core.model import Model, Type
from ggufsmith.core.threads import use_threads
from ggufsmith.quant.codec import FLOAT_TYPES
from ggufsmith.quant.formats import FORMATS
from ggufsmith.quant.presets import PRESETS, Plan, Preset, plan_types
from ggufsmith.quant.tensors import with_types
from ggufsmith.source import AnyModel, open_source, weights_of
from ggufsmith.stages.output import ModelFile, Output


def convert(
    model: AnyModel,
    output: StrPath,
    type: str | None = None,
    *,
    split_max_size: int | str | None = None,
    adapter_base: StrPath | None = None,
    threads: int | None = None,
) -> ModelFile:
    """Write a GGUF file in `type`: BF16, F16 or F32. By default each matrix keeps its own, and loses nothing."""
    if type is not None and type.upper() not in (choices := [t.name for t in FLOAT_TYPES]):
        raise InputError(f"convert writes {', '.join(choices)}, not {type!r}; use quantize for other types")
    target = Output.of(output, split_max_size)
    with use_threads(threads):
        source = weights_of(open_source(model, adapter_base))
        preset, plan = lossless(source)
        if type is not None:
            preset = PRESETS[type.upper()]
            plan = plan_types(source, preset, imatrix=False)
        return target.save(with_types(source, plan, preset.keys), source.files, "convert")


def lossless(model: Model) -> tuple[Preset, Plan]:
    """The types that change no value, and the preset named after the commonest float type.

    A model that is published in MXFP4 has no other block type, and keeps that one.
    """
    blocks = {tensor.type for tensor in model.tensors.values()} & FORMATS.keys()
    decoded = set() if blocks == {Type.MXFP4} else blocks
    plan, sizes = {}, Counter[Type]()
    for name, tensor in model.tensors.items():
        plan[name] = Type.F32 if tensor.type in decoded else tensor.type
        sizes[plan[name]] += tensor.size
    return PRESETS[max(FLOAT_TYPES, key=sizes.__getitem__).name], plan
