"""Finds a checkpoint: a folder as it is, or a hub model with only the files that conversion reads."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from ggufsmith.convertor.vocab.reading import VOCABULARY_FILES
from ggufsmith.convertor.weights import adapter
from ggufsmith.convertor.weights.files import OTHER_PATTERNS, STANDARD_NAMES, weight_files
from ggufsmith.core.errors import InputError
from ggufsmith.core.progress import progress_shown

SMALL_FILES = (
    "config.json", "generation_config.json", "README.md", "modules.json", "*Pooling/config.json", adapter.CONFIG,
    *(f"{name}.index.json" for name in STANDARD_NAMES), *VOCABULARY_FILES, "merges.txt",
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja",
)  # fmt: skip
_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(.+))?")


@dataclass(frozen=True)
class Location:
    folder: Path
    name: str  # the last part of the hub id, or the folder's name
    hub_id: str | None = None
    revision: str | None = None  # the commit


def locate(source: str, check: Callable[[Path], object], weights: bool) -> Location:
    """`check` sees the folder before any weights are downloaded, and raises to refuse it."""
    if Path(source).is_dir():
        folder = Path(source).absolute()
        if cached := re.search(r"models--(.+?)--([^/]+)/snapshots/(\w+)$", folder.resolve().as_posix()):
            return Location(Path(source), cached[2], f"{cached[1]}/{cached[2]}", cached[3])
        return Location(Path(source), folder.resolve().name if folder.name == ".." else folder.name)
    if not (match := _HUB_ID.fullmatch(source)):
        raise InputError(f"{source}: no such file or folder")

    hub_id = match[1]
    folder = _download(source, hub_id, match[2], list(SMALL_FILES), bars=False)
    if (folder / adapter.CONFIG).exists():
        choices = [[name] for name in adapter.WEIGHTS]
    else:
        check(folder)
        index = folder / f"{STANDARD_NAMES[0]}.index.json"
        choices = [[STANDARD_NAMES[0]]] * (not index.exists()) + [weight_files(folder), [STANDARD_NAMES[1]]]
        choices += [[pattern] for pattern in OTHER_PATTERNS]
    for names in choices if weights else ():  # the first form of the weights that the hub has
        if not all(any(folder.glob(name)) for name in names):
            _download(source, hub_id, folder.name, names, bars=progress_shown())
        if any(any(folder.glob(name)) for name in names):
            break
    return Location(folder, hub_id.rpartition("/")[2], hub_id, folder.name)


def _download(source: str, hub_id: str, revision: str | None, files: list[str], bars: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with nullcontext() if bars else disable_progress_bars():
            return Path(snapshot_download(hub_id, revision=revision, allow_patterns=files))
    except Exception as error:  # its HTTP client's errors share no base class with its own
        cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise InputError(f"{source}: no such file or folder, and the hub did not give it: {cause}") from error
