import logging
import math
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from ggufsmith.core.errors import InputError
from ggufsmith.core.files import StrPath
from ggufsmith.core.marks import EFFORT_KEY, REALLOCATED
from ggufsmith.core.model import Model
from ggufsmith.core.shards import read_model
from ggufsmith.core.staging import check_output, publish, staged, workspace
from ggufsmith.data import CALIBRATION_TEXT
from ggufsmith.defaults import EFFORTS
from ggufsmith.pipeline.job import Job, find_effort, job_fingerprint
from ggufsmith.pipeline.machine import use_machine
from ggufsmith.pipeline.output import ModelFile, Output, TensorInfo, listed, parse_size, tensor_infos, tensor_table
from ggufsmith.pipeline.overrides import parse_overrides, with_metadata
from ggufsmith.pipeline.planning import Request
from ggufsmith.pipeline.saved import Saved
from ggufsmith.quant.planning.presets import Plan, find_preset, plan_types
from ggufsmith.quant.planning.recipe import apply_rules, find_type, read_rules, recipe_text
from ggufsmith.quant.planning.roles import NEED_CALIBRATION, fitting_type, output_name, role_of
from ggufsmith.quant.rounding.imatrix_files import read_imatrix
from ggufsmith.source import AnyModel, calibration_chunks, open_source, weights_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class QuantizedFile(ModelFile):
    effort: str
    reallocated: bool  # the types are not the preset's
    tensors: list[TensorInfo]

    def __str__(self) -> str:
        summary = super().__str__() + (", reallocated" if self.reallocated else "")
        return summary if self.path else f"{tensor_table(self.tensors)}\n\n{summary}"


def quantize(
    model: AnyModel,
    preset: str | None = None,
    output: StrPath | None = None,
    *,
    effort: str | None = None,
    imatrix: StrPath | None = None,
    text_file: StrPath | None = None,
    chunks: int | None = None,
    context: int | None = None,
    parse_special: bool = False,
    size: int | str | None = None,
    bpw: float | None = None,
    recipe: StrPath | None = None,
    for_gpu: bool = False,
    save_recipe: StrPath | None = None,
    tensor_type: str | Sequence[str] = (),
    output_tensor_type: str | None = None,
    token_embedding_type: str | None = None,
    leave_output_tensor: bool = False,
    pure: bool = False,
    allow_requantize: bool = False,
    override_kv: str | Sequence[str] = (),
    split_max_size: int | str | None = None,
    dry_run: bool = False,
    adapter_base: StrPath | None = None,
    mtp: bool | None = None,
    stream: bool = False,
    device: str = "cpu",
    threads: int | None = None,
) -> QuantizedFile:
    """Write one quantized file. Its types come from `preset`, from `recipe`, or from a `size` or `bpw` limit.

    The effort is `fast`, or `best` under a limit with no imatrix. `fast` is guided by `imatrix`, or by
    calibration if a text or chunk count is given or its types need it. The other efforts always calibrate.
    Types are allocated so that llama.cpp runs them quickly on a CPU, unless the file is `for_gpu`.
    """
    limited = size is not None or bpw is not None
    named_text = text_file is not None or chunks is not None
    effort = find_effort(effort or ("best" if limited and imatrix is None else "fast"))
    tunes = EFFORTS[effort].tunes
    for wrong, cause in (
        (preset is None and recipe is None and not limited, "give a preset, a recipe, or a size or bpw limit"),
        (size is not None and bpw is not None, "give either a size or a bpw limit, not both"),
        (bpw is not None and not (math.isfinite(bpw) and bpw > 0), f"bpw must be a positive number, not {bpw}"),
        (pure and (preset is None or limited), "a pure file needs a preset, and takes no size or bpw limit"),
        (leave_output_tensor and bool(output_tensor_type), "either leave the output tensor or give it a type"),
        (output is None and not dry_run, "give an output file, or ask for a dry run"),
    ):
        if wrong:
            raise InputError(cause)
    if imatrix is not None and tunes:
        log.warning("%s is not used: the effort %s gathers fuller statistics from the text", imatrix, effort)
    elif imatrix is not None and named_text and not limited:
        log.warning("the calibration text is not used, since an imatrix was given")
    chosen = None if preset is None else find_preset(preset)
    limit = None if size is None else parse_size(size)
    target = None if dry_run or output is None else Output.of(output, split_max_size)
    text = Path(text_file or CALIBRATION_TEXT)
    rules = read_rules(listed(tensor_type), recipe)

    with use_machine(threads, device), ExitStack() as cleanup:
        source = weights_of(open_source(model, adapter_base, mtp, stream=stream), full_precision=not allow_requantize)
        inputs = [*source.files, text, *(Path(file) for file in (imatrix, recipe) if file)]
        if target and save_recipe and target.path.resolve() == Path(save_recipe).resolve():
            raise InputError(f"{target.path}: the recipe would overwrite the output")
        for path in filter(None, (output if target else None, save_recipe)):
            check_output(Path(path), inputs)
        if overrides := parse_overrides(listed(override_kv), source.metadata):
            source = with_metadata(source, {**source.metadata, **overrides})
        importance = None if imatrix is None else read_imatrix(Path(imatrix)).fitted_to(source)
        ends = _end_types(source, token_embedding_type, output_tensor_type, leave_output_tensor)
        request = Request(chosen, limit, bpw, apply_rules(source, rules) | ends, pure, overrides, for_gpu)

        ids = None
        own = 0
        job_key = ""
        if limited or tunes or (not importance and (named_text or _needs_calibration(source, request))):
            ids = calibration_chunks(source, text, context, chunks, parse_special)
            if tunes and text_file is None and request.is_guided and (target or request.is_allocated(EFFORTS[effort])):
                from ggufsmith.tuning.own_text import own_tokens

                own = own_tokens(source, ids, chunks)
            settings = [effort, chosen and chosen.name, limit, bpw, request.fixed, pure, override_kv, text.name, mtp]
            job_key = job_fingerprint(source, ids, settings, own, for_gpu, target, device)
        if target:
            folder = cleanup.enter_context(workspace(target.path, job_key))
        else:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        job = Job(source, effort, Saved(folder), ids, text.name, None if tunes else importance, own, folds=tunes)
        design = job.design(request)
        files = list[Path]()
        quantized = design.applied_to(source)
        if target:
            target.check(quantized, inputs)
            ((unfinished_files,),) = (done.values() for done in job.write({target.path.name: design}, target.limit))
            files = publish(unfinished_files, target.path.parent)
            quantized = read_model(files[0])  # tuning may have given way to plain rounding
        if save_recipe:
            with staged(Path(save_recipe)) as unfinished:
                unfinished.write_text(recipe_text(quantized), "utf-8")
    file = ModelFile.describe(quantized, files)
    summary = vars(replace(file, preset=design.preset.name) if design.preset.widens else file)
    effort = quantized.get(EFFORT_KEY, str, effort)
    reallocated = REALLOCATED in quantized.metadata
    return QuantizedFile(**summary, effort=effort, reallocated=reallocated, tensors=tensor_infos(quantized))


def _end_types(model: Model, embedding: str | None, output: str | None, leave_output: bool) -> Plan:
    """A tied embedding is also the output tensor. Given both types, it takes the embedding's, as in llama-quantize."""
    plan = Plan()
    head = output_name(model)
    if output and head in model.tensors:
        plan[head] = fitting_type(model.tensors[head], find_type(output, "--output-tensor-type"))
    if leave_output and "output.weight" in model.tensors:
        plan[head] = model.tensors[head].type
    if embedding:
        type = find_type(embedding, "--token-embedding-type")
        plan |= {name: fitting_type(t, type) for name, t in model.tensors.items() if role_of(name) == "embedding"}
    return plan


def _needs_calibration(model: Model, request: Request) -> bool:
    plan = (plan_types(model, request.preset, True, request.pure) if request.preset else {}) | request.fixed
    if not (types := NEED_CALIBRATION & {type for name, type in plan.items() if type != model.tensors[name].type}):
        return False
    from ggufsmith.runtime.architectures import can_run

    if not can_run(model):
        cause = f"{min(types).name} needs an imatrix, and ggufsmith cannot run {model.architecture} to collect one"
        raise InputError(f"{model.source}: {cause}; give one from llama-imatrix")
    log.warning("%s needs an imatrix, so one is collected from the bundled text", min(types).name)
    return True
