from collections.abc import Sequence
from pathlib import Path

from ggufsmith.checks.programs import Programs
from ggufsmith.core.files import StrPath
from ggufsmith.data import EVALUATION_TEXT
from ggufsmith.defaults import HUB_FILE_LIMIT, RELEASE_PRESETS
from ggufsmith.pipeline.machine import use_machine
from ggufsmith.pipeline.output import Output, listed
from ggufsmith.pipeline.releasing.description import described
from ggufsmith.pipeline.releasing.make import make
from ggufsmith.pipeline.releasing.options import Options, effort_and_imatrix, read_choices, storable_bound
from ggufsmith.pipeline.releasing.plan import DryRun, Plan, plan
from ggufsmith.pipeline.releasing.publish import publish
from ggufsmith.pipeline.releasing.subject import Original
from ggufsmith.pipeline.releasing.targets import checked_labels
from ggufsmith.pipeline.releasing.validate import validate
from ggufsmith.publishing.folder import Folder, open_folder
from ggufsmith.publishing.report import Report
from ggufsmith.publishing.repository import Repository
from ggufsmith.publishing.upload import catch_up
from ggufsmith.quant.planning.recipe import read_rules
from ggufsmith.source import AnyModel, open_source, plain_name


def release(
    model: AnyModel,
    presets: str | Sequence[str] | None = None,
    output: StrPath | None = None,
    *,
    effort: str | None = None,
    text_file: StrPath | None = None,
    chunks: int | None = None,
    imatrix: StrPath | None = None,
    tensor_type: str | Sequence[str] = (),
    recipe: StrPath | None = None,
    for_gpu: bool = False,
    eval_file: StrPath | None = None,
    eval_chunks: int | None = None,
    context: int | None = None,
    parse_special: bool = False,
    name: str | None = None,
    override_kv: str | Sequence[str] = (),
    chat_template: StrPath | None = None,
    card_template: StrPath | None = None,
    split_max_size: int | str = HUB_FILE_LIMIT,
    max_kld: float | None = None,
    llama_cpp: StrPath | None = None,
    upload: str | None = None,
    public: bool = False,
    force: bool = False,
    dry_run: bool = False,
    adapter_base: StrPath | None = None,
    mtp: bool | None = None,
    device: str = "cpu",
    threads: int | None = None,
) -> Report | DryRun:
    """Add `NAME-PRESET.gguf` to the release in `output`, for each preset that passes validation.

    `presets` may also hold sizes such as `12GB`, and `all`. The effort is `tuned`, or `fast` with an `imatrix`.
    Only what is missing or stale is done, and what the folder and the repository already hold stays.
    """
    chosen_effort, imatrix_file = effort_and_imatrix(effort, imatrix)
    options = Options(
        labels=[] if recipe and presets is None else checked_labels(RELEASE_PRESETS if presets is None else presets),
        effort=chosen_effort,
        text=Path(text_file) if text_file else None,
        chunks=chunks,
        context=context,
        parse_special=parse_special,
        imatrix=imatrix_file,
        rules=read_rules(listed(tensor_type), recipe),
        recipe=Path(recipe) if recipe else None,
        for_gpu=for_gpu,
        eval_text=Path(eval_file or EVALUATION_TEXT),
        eval_chunks=eval_chunks,
        max_kld=storable_bound(max_kld),
        programs=Programs.find(llama_cpp),
        split_max_size=Output.of("", split_max_size).limit.bytes,
        choices=read_choices(name, override_kv, chat_template, card_template),
        device=device.lower(),
    )
    hub = Repository(upload, public) if upload else None
    with use_machine(threads, device):
        original = Original(open_source(model, adapter_base, mtp))
        with open_folder(Path(output or f"{plain_name(name or original.name)}-GGUF"), force) as folder:
            if hub:
                catch_up(folder, hub)
            if dry_run and folder.report is None:
                original = Original(original.source, is_hashed=False)
            planned = plan(original, options, folder, hub)
            if dry_run:
                return planned.dry_run()
            folder.report = described(planned)
            make(planned, folder)
            validate(planned, folder)
            if _reused_wrong_tensors(planned, folder):
                make(again := plan(original, options, folder, hub), folder)
                validate(again, folder)
            publish(planned, folder, hub.name if hub else None, public)
            return folder.record


def _reused_wrong_tensors(planned: Plan, folder: Folder) -> bool:
    """An earlier version may have converted this source otherwise."""
    reused = {step.label for step in planned.asked if step.file}
    return any(file.preset in reused and file.failed("weights") for file in folder.record.files)
