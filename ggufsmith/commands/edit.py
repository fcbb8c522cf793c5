from collections.abc import Sequence
from pathlib import Path

from ggufsmith.core.errors import InputError
from ggufsmith.core.files import StrPath
from ggufsmith.core.threads import use_threads
from ggufsmith.core.vocabulary import TEMPLATE_KEY
from ggufsmith.pipeline.output import ModelFile, Output, listed
from ggufsmith.pipeline.overrides import check_syntax, parse_overrides, read_template, with_metadata
from ggufsmith.source import open_gguf


def edit(
    file: StrPath,
    output: StrPath,
    *,
    override_kv: str | Sequence[str] = (),
    remove: str | Sequence[str] = (),
    chat_template: StrPath | None = None,
    split_max_size: int | str | None = None,
    threads: int | None = None,
) -> ModelFile:
    """Copy a GGUF file with other metadata. No tensor changes.

    `chat_template` is a Jinja file, or a JSON file with a `chat_template` field.
    """
    if not (override_kv or remove or chat_template):
        raise InputError("give a key to set or remove, or a chat template")
    model = open_gguf(file)
    target = Output.of(output, split_max_size)
    if unknown := [key for key in listed(remove) if key not in model.metadata]:
        raise InputError(f"{file}: has no key {unknown[0]} to remove")
    metadata = {key: value for key, value in model.metadata.items() if key not in listed(remove)}
    changes = parse_overrides(listed(override_kv), metadata)
    if chat_template is not None:
        changes[TEMPLATE_KEY] = read_template(Path(chat_template))
    elif isinstance(template := changes.get(TEMPLATE_KEY), str):
        check_syntax(TEMPLATE_KEY, template)
    with use_threads(threads):
        inputs = [*model.files, *([Path(chat_template)] if chat_template else [])]
        return target.save(with_metadata(model, metadata | changes), inputs, "edit")
