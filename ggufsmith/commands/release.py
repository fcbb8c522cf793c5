import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ggufsmith.checks.programs import Programs
from ggufsmith.core.errors import InputError
from ggufsmith.core.files import StrPath
from ggufsmith.data import EVALUATION_TEXT
from ggufsmith.defaults import HUB_FILE_LIMIT, RELEASE_PRESETS
from ggufsmith.pipeline.machine import use_machine
from ggufsmith.pipeline.output import Output, listed, parse_size
from ggufsmith.pipeline.releasing.description import described
from ggufsmith.pipeline.releasing.options import Options, effort_and_imatrix, read_choices, storable_bound
from ggufsmith.pipeline.releasing.plan import DryRun, plan
from ggufsmith.pipeline.releasing.spreading import Cluster
from ggufsmith.pipeline.releasing.subject import Original
from ggufsmith.pipeline.releasing.targets import checked_labels
from ggufsmith.pipeline.releasing.turns import carry_out
from ggufsmith.publishing.folder import open_folder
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
    max_disk: int | str | None = None,
    stream: bool = False,
    scheduler: str | None = None,
    adapter_base: StrPath | None = None,
    mtp: bool | None = None,
    device: str = "cpu",
    threads: int | None = None,
) -> Report | DryRun:
    """Add `NAME-PRESET.gguf` to the release in `output`, for each preset that passes validation.

    `presets` may also hold sizes such as `12GB`, and `all`. The effort is `tuned`, or `fast` with an `imatrix`.
    Only what is missing or stale is done, and what the folder and the repository already hold stays.
    If the folder would exceed `max_disk` or its disk, files are uploaded and deleted in turns.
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
        max_disk=None if max_disk is None else parse_size(max_disk),
    )
    hub = Repository(upload, public) if upload else None
    with use_machine(threads, device):
        opening: dict[str, Any] = {"adapter_base": adapter_base, "mtp": mtp, "stream": stream}
        original = Original(open_source(model, **opening))
        with open_folder(Path(output or f"{plain_name(name or original.name)}-GGUF"), force) as folder:
            if hub:
                catch_up(folder, hub)
            if dry_run and folder.report is None:
                original = Original(original.source, is_hashed=False)
            planned = plan(original, options, folder, hub)
            if dry_run:
                return planned.dry_run()
            folder.report = described(planned)
            cluster = Cluster(scheduler, _for_workers(original, model, opening), threads) if scheduler else None
            replan = partial(plan, original, options, folder, hub)
            carry_out(planned, replan, folder, hub.name if hub else None, public, cluster)
            return folder.record


def _for_workers(original: Original, model: AnyModel, opening: dict[str, Any]) -> dict[str, Any]:
    """How they open the same source, from another folder and at a later time."""
    conversion = original.source.conversion
    if conversion is None:
        return opening | {"source": original.model.files[0].absolute()}
    if not isinstance(model, str | os.PathLike):
        raise InputError("a cluster's workers cannot open a model that is in memory: save it where they can")
    is_adapter = conversion.base != conversion.location
    base = conversion.base.address if is_adapter else None
    return opening | {"source": conversion.location.address, "adapter_base": base}
