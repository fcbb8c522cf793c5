"""A GGUF file on the hub, named as llama.cpp's `-hf` names it: `OWNER/REPO:Q4_K_M`."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from ggufsmith.core.errors import InputError, Missing
from ggufsmith.core.hub import bars, blame_hub, retried
from ggufsmith.core.shards import SHARD_ENDING

_NAME = re.compile(r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(\w[\w.-]*/\w[\w.-]*)(?:@([^:]+))?:([^@]+)(?:@(.+))?")
_NO_MODEL = re.compile(r"(?i)mmproj|imatrix\.gguf$|^imatrix")


@dataclass(frozen=True)
class HubFile:
    repo: str
    revision: str  # the commit
    tag: str
    shards: list[str]

    def __str__(self) -> str:
        return f"{self.repo}@{self.revision}:{self.tag}"

    def download(self, cache: Path | None = None) -> Path:
        """Gives the first shard."""
        from huggingface_hub import hf_hub_download

        fetch = partial(hf_hub_download, self.repo, revision=self.revision, cache_dir=cache, tqdm_class=bars())
        with blame_hub(f"{self.repo}:{self.tag}", "the hub did not give it"):
            first, *_ = [Path(str(retried(partial(fetch, name)))) for name in self.shards]
        return first


def names_hub_file(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and not Path(name).exists()


def find_hub_file(name: str) -> HubFile:
    """The tag is the end of a file's name, or all of it."""
    from huggingface_hub import HfApi

    match = _NAME.fullmatch(name)
    assert match is not None
    repo = match[1]
    revision = match[2] or match[4]
    tag = match[3]
    with blame_hub(name, "no such file, and the hub did not give it"):
        info = retried(lambda: HfApi().model_info(repo, revision=revision))
    models = _models([sibling.rfilename for sibling in info.siblings or []])
    ending = re.compile(rf"(?i)(^|[-._/]){re.escape(SHARD_ENDING.sub('', re.sub('(?i)[.]gguf$', '', tag)))}$")
    if not (stems := sorted((stem for stem in models if ending.search(stem)), key=len)):
        raise Missing(f"{name}: the repository has no such file; it has {', '.join(models) or 'no GGUF file'}")
    if others := [stem for stem in stems[1:] if not stem.startswith(ending.sub("", stems[0]))]:  # but UD-Q4_K_M
        raise InputError(f"{name}: both {stems[0]} and {others[0]} match; give a file's name after the colon")
    return HubFile(repo, str(info.sha), tag, models[stems[0]])


def repo_and_revision(cached: Path) -> tuple[str | None, str | None]:
    """Of a file or folder in the hub's cache."""
    match = re.search(r"models--(?:([^/]+?)--)?([^/]+)/snapshots/(\w+)(/|$)", cached.as_posix())
    return ("/".join(filter(None, match.groups()[:2])), match[3]) if match else (None, None)


def _models(names: list[str]) -> dict[str, list[str]]:
    """Each model's files, by their name without its ending. A whole file goes before shards."""
    models = dict[str, list[str]]()
    for name in sorted(names):
        if name.lower().endswith(".gguf") and not _NO_MODEL.search(PurePosixPath(name).name):
            models.setdefault(SHARD_ENDING.sub("", name[:-5]), []).append(name)
    return {stem: [name for name in files if name[:-5] == stem] or files for stem, files in models.items()}
