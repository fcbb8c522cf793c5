import logging
import math
from dataclasses import dataclass
from pathlib import Path

from ggufsmith.core.errors import InputError
from ggufsmith.core.files import StrPath, check_output, staged
from ggufsmith.core.reader import read_gguf
from ggufsmith.core.threads import use_threads
from ggufsmith.quant.imatrix import Imatrix
from ggufsmith.quant.presets import find_preset
from ggufsmith.quant.recipe import apply_rules, read_recipe, recipe_text
from ggufsmith.source import CALIBRATION_TEXT, chunks_for, open_source, weights_of
from ggufsmith.stages.job import Job, find_effort
from ggufsmith.stages.output import ModelFile, TensorInfo, tensor_infos, tensor_table
from ggufsmith.stages.planning import REALLOCATED, Request, parse_size

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class QuantizedFile(ModelFile):
    effort: str
    reallocated: bool  # the types are not the preset's
    tensors: list[TensorInfo]

    def __str__(self) -> str:
        summary = super().__str__() + ", reallocated" * self.reallocated
        return summary if self.path else f"{tensor_table(self.tensors)}\n\n{summary}"


def quantize(
    model: StrPath,
    preset: str | None = None,
    output: StrPath | None = None,
    *,
    effort: str | None = None,
    imatrix: StrPath | None = None,
    text_file: StrPath | None = None,
    chunks: int | None = None,
    context: int | None = None,
    size: int | str | None = None,
    bpw: float | None = None,
    recipe: StrPath | None = None,
    save_recipe: StrPath | None = None,
    dry_run: bool = False,
    adapter_base: StrPath | None = None,
    threads: int | None = None,
) -> QuantizedFile:
    """Write one quantized file. Its types come from `preset`, from `recipe`, or from a `size` or `bpw` limit.

    The effort is `fast`, or `best` under a limit with no imatrix. `fast` is guided by `imatrix`, or by
    calibration if a text or chunk count is given. The other efforts always calibrate.
    """
    limited, named_text = size is not None or bpw is not None, text_file is not None or chunks is not None
    effort = find_effort(effort or ("best" if limited and imatrix is None else "fast"))
    for wrong, cause in (
        (preset is None and recipe is None and not limited, "give a preset, a recipe, or a size or bpw limit"),
        (size is not None and bpw is not None, "give either a size or a bpw limit, not both"),
        (bpw is not None and not (math.isfinite(bpw) and bpw > 0), f"bpw must be a positive number, not {bpw}"),
        (output is None and not dry_run, "give an output file, or ask for a dry run"),
    ):
        if wrong:
            raise InputError(cause)
    if imatrix is not None and effort != "fast":
        log.warning("%s is not used: the effort %s gathers fuller statistics from the text", imatrix, effort)
    elif imatrix is not None and named_text and not limited:
        log.warning("the calibration text is not used, since an imatrix was given")
    chosen, limit = None if preset is None else find_preset(preset), None if size is None else parse_size(size)
    path, text = None if dry_run or output is None else Path(output), Path(text_file or CALIBRATION_TEXT)

    with use_threads(threads):
        source = weights_of(open_source(model, adapter_base), full_precision=True)
        inputs = [*source.files, text, *(Path(file) for file in (imatrix, recipe) if file)]
        outputs = [Path(file) for file in (path, save_recipe) if file]
        if len({file.resolve() for file in outputs}) < len(outputs):
            raise InputError(f"{path}: the recipe would overwrite the output")
        for file in outputs:
            check_output(file, inputs)
        importance = None if imatrix is None else Imatrix.from_model(read_gguf(Path(imatrix)))
        if importance:
            importance.check_against(source)
        fixed = apply_rules(source, read_recipe(Path(recipe))) if recipe else {}
        ids = chunks_for(source, text, context, chunks) if named_text or limited or effort != "fast" else None

        job = Job(source, effort, ids, text.name, importance if effort == "fast" else None)
        design = job.design(Request(chosen, limit, bpw, fixed))
        if path:
            with staged(path) as scratch:
                job.write({scratch: design})
        quantized = design.applied_to(source)
        if save_recipe:
            with staged(Path(save_recipe)) as scratch:
                scratch.write_text(recipe_text(quantized), "utf-8")
    summary = ModelFile.describe(quantized, path, design.preset.name)
    return QuantizedFile(
        **vars(summary), effort=effort, reallocated=REALLOCATED in design.keys, tensors=tensor_infos(quantized)
    )
