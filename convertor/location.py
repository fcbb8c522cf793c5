"""Finds a checkpoint: a folder as it is, or a hub model with only the files that conversion reads."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, partialmethod
from pathlib import Path
from typing import Any

from ggufsmith.convertor.vocab.reading import VOCABULARY_FILES
from ggufsmith.convertor.weights import adapter
from ggufsmith.convertor.weights.files import OTHER_PATTERNS, STANDARD_NAMES, weight_files
from ggufsmith.core.errors import Missing, blame
from ggufsmith.core.hub import blame_hub, retried
from ggufsmith.core.progress import progress_shown

SMALL_FILES = (
    "config.json", "generation_config.json", "README.md", "modules.json", "*Pooling/config.json", adapter.CONFIG,
    *(f"{name}.index.json" for name in STANDARD_NAMES), *VOCABULARY_FILES, "merges.txt",
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja",
)  # fmt: skip
_NOT_GIVEN = "no such file or folder, and the hub did not give it"
_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(.+))?")


@dataclass(frozen=True)
class Location:
    folder: Path
    name: str  # the last part of the hub id, or the folder's name
    hub_id: str | None = None
    revision: str | None = None  # the commit


def locate(source: str, check: Callable[[Path], object], weights: bool, cache: Path | None = None) -> Location:
    """`check` sees any folder but an adapter's before its weights are downloaded, and raises to refuse it."""
    with blame(source, OSError, ValueError):
        is_local = Path(source).is_dir()
    hub_id, revision = (None, None) if is_local else _split(source)
    folder = _download(source, hub_id, revision, list(SMALL_FILES), cache, bars=False) if hub_id else Path(source)
    if not (is_adapter := (folder / adapter.CONFIG).exists()):
        check(folder)
    if hub_id is None:
        if cached := re.search(r"models--(?:([^/]+?)--)?([^/]+)/snapshots/(\w+)$", folder.resolve().as_posix()):
            return Location(folder, cached[2], "/".join(filter(None, cached.groups()[:2])), cached[3])
        return Location(folder, folder.resolve().name if folder.name == ".." else folder.absolute().name)

    if is_adapter:
        choices = [[name] for name in adapter.WEIGHTS]
    else:
        index = folder / f"{STANDARD_NAMES[0]}.index.json"
        choices = [[STANDARD_NAMES[0]]] * (not index.exists()) + [weight_files(folder), [STANDARD_NAMES[1]]]
        choices += [[pattern] for pattern in OTHER_PATTERNS]
    for names in choices if weights else ():  # the first form of the weights that the hub has
        if not all((folder / name).exists() for name in names):
            _download(source, hub_id, folder.name, names, cache, bars=progress_shown())
        if any(any(folder.glob(name)) for name in names):
            break
    return Location(folder, hub_id.rpartition("/")[2], hub_id, folder.name)


def pinned(source: str) -> str:
    """A hub id with the commit that it now stands for."""
    from huggingface_hub import HfApi

    hub_id, revision = _split(source)
    if re.fullmatch("[0-9a-f]{40}", revision or ""):
        return f"{hub_id}@{revision}"
    with blame_hub(source, _NOT_GIVEN):
        return f"{hub_id}@{retried(lambda: HfApi().model_info(hub_id, revision=revision)).sha}"


def is_cached(source: str) -> bool:
    """Whether the user's own cache has weights of this pinned model."""
    from huggingface_hub import try_to_load_from_cache

    hub_id, revision = _split(source)
    config = try_to_load_from_cache(hub_id, "config.json", revision=revision)
    return isinstance(config, str) and all(
        Path(config).with_name(name).exists() for name in weight_files(Path(config).parent)
    )


def _split(source: str) -> tuple[str, str | None]:
    if not (match := _HUB_ID.fullmatch(source)):
        raise Missing(f"{source}: no such file or folder")
    return match[1], match[2]


def _download(source: str, hub_id: str, revision: str | None, files: list[str], cache: Path | None, bars: bool) -> Path:
    from huggingface_hub import snapshot_download
    from tqdm import tqdm

    logging.getLogger("huggingface_hub._snapshot_download").setLevel(logging.ERROR)  # of forms that a model lacks
    quiet: Any = None if bars else type("Quiet", (tqdm,), {"__init__": partialmethod(tqdm.__init__, disable=True)})
    fetch = partial(
        snapshot_download, hub_id, revision=revision, allow_patterns=files, cache_dir=cache, tqdm_class=quiet
    )
    with blame_hub(source, _NOT_GIVEN):
        return Path(str(retried(fetch, network=revision is not None)))
