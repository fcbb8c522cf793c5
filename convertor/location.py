"""Finds a checkpoint: a folder as it is, or a hub model with only the files that conversion reads."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ggufsmith.convertor.purpose import MODULE_FILES
from ggufsmith.convertor.vocab.reading import VOCABULARY_FILES
from ggufsmith.convertor.weights import adapter
from ggufsmith.convertor.weights.files import OTHER_PATTERNS, STANDARD_NAMES, weight_files
from ggufsmith.core.errors import Missing, blame
from ggufsmith.core.hub import bars, blame_hub, retried
from ggufsmith.core.hub_files import repo_and_revision

log = logging.getLogger(__name__)

SMALL_FILES = (
    "config.json", "generation_config.json", "README.md", *MODULE_FILES, adapter.CONFIG,
    *(f"{name}.index.json" for name in STANDARD_NAMES), *VOCABULARY_FILES, "merges.txt",
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja",
)  # fmt: skip
LICENCE_FILES = ("[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*", "N[Oo][Tt][Ii][Cc][Ee]*", "USE_POLICY*", "COPYING*")
_NOT_GIVEN = "no such file or folder, and the hub did not give it"
_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(.+))?")


@dataclass(frozen=True)
class Location:
    folder: Path
    name: str  # the last part of the hub id, or the folder's name
    hub_id: str | None = None
    revision: str | None = None  # the commit
    remote: str | None = None  # what the user called it, if it is fetched from the hub
    cache: Path | None = None

    @property
    def address(self) -> str:
        """What `locate` finds it by, from anywhere."""
        return f"{self.hub_id}@{self.revision}" if self.remote else str(self.folder.absolute())

    @property
    def has_weights(self) -> bool:
        return not self.remote or all((self.folder / name).exists() for name in weight_files(self.folder))


def locate(source: str, cache: Path | None = None, files: Sequence[str] = (*SMALL_FILES, *LICENCE_FILES)) -> Location:
    """Of a hub model, only the small files are downloaded."""
    with blame(source, OSError, ValueError):
        is_local = Path(source).is_dir()
    if not is_local:
        hub_id, revision = _split(source)
        folder = _download(source, hub_id, revision, list(files), cache, shown=False)
        return Location(folder, hub_id.rpartition("/")[2], hub_id, folder.name, source, cache)
    folder = Path(source)
    repo, revision = repo_and_revision(folder.resolve())
    if repo and revision == folder.resolve().name:
        return Location(folder, repo.rpartition("/")[2], repo, revision)
    return Location(folder, folder.resolve().name if folder.name == ".." else folder.absolute().name)


def fetch_weights(location: Location) -> None:
    """The first form of the weights that the hub has."""
    folder = location.folder
    if not (location.remote and location.hub_id):
        return
    if (folder / adapter.CONFIG).exists():
        choices = [[name] for name in adapter.WEIGHTS]
    else:
        index = folder / f"{STANDARD_NAMES[0]}.index.json"
        choices = ([[STANDARD_NAMES[0]]] if not index.exists() else []) + [weight_files(folder), [STANDARD_NAMES[1]]]
        choices += [[pattern] for pattern in OTHER_PATTERNS]
    for names in choices:
        if not all((folder / name).exists() for name in names):
            _download(location.remote, location.hub_id, location.revision, names, location.cache, shown=True)
        if any(any(folder.glob(name)) for name in names):
            return


def remote_dtypes(location: Location) -> dict[str, str]:
    """The types of a hub model's tensors, from its files' headers alone. Empty if the hub does not give them."""
    from huggingface_hub import HfApi

    try:
        files = HfApi().get_safetensors_metadata(str(location.hub_id), revision=location.revision).files_metadata
    except Exception as error:  # the download will say what is wrong, or the weights themselves
        log.debug("%s: no headers: %s", location.hub_id, type(error).__name__)
        return {}
    return {name: tensor.dtype for file in files.values() for name, tensor in file.tensors.items()}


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
    return any(all((folder / name).exists() for name in weight_files(folder)) for folder in _snapshots(source))


def cached_files(source: str) -> list[Path]:
    """Those of this pinned model that are in the user's own cache, where they may have been edited."""
    return sorted(path for folder in _snapshots(source) for path in folder.rglob("*") if path.is_file())


def _snapshots(source: str) -> list[Path]:
    from huggingface_hub import try_to_load_from_cache

    hub_id, revision = _split(source)
    config = try_to_load_from_cache(hub_id, "config.json", revision=revision)
    return [Path(config).parent] if isinstance(config, str) else []


def _split(source: str) -> tuple[str, str | None]:
    if not (match := _HUB_ID.fullmatch(source)):
        raise Missing(f"{source}: no such file or folder")
    return match[1], match[2]


def _download(
    source: str, hub_id: str, revision: str | None, files: list[str], cache: Path | None, shown: bool
) -> Path:
    from huggingface_hub import snapshot_download

    logging.getLogger("huggingface_hub._snapshot_download").setLevel(logging.ERROR)  # of forms that a model lacks
    fetch = partial(
        snapshot_download, hub_id, revision=revision, allow_patterns=files, cache_dir=cache, tqdm_class=bars(shown)
    )
    with blame_hub(source, _NOT_GIVEN):
        return Path(str(retried(fetch, network=revision is not None)))
