"""A release's repository on the hub, as it is at one commit."""

import logging
import tempfile
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path

from ggufsmith.core.errors import InputError, Missing
from ggufsmith.core.files import read_text, sha256_of
from ggufsmith.core.hub import bars, blame_hub, retried
from ggufsmith.publishing.merging import Card
from ggufsmith.publishing.report import CARD, DOCUMENTS, REPORT, FileReport, Report
from ggufsmith.publishing.stored import REPO_NAME, read_report

log = logging.getLogger(__name__)


def check_repo(repo: str) -> None:
    if not REPO_NAME.fullmatch(repo):
        raise InputError(f"cannot upload to {repo!r}: a repository is named like OWNER/NAME")


def download(repo: str, name: str, folder: Path, revision: str | None = None, shown: bool = True) -> Path:
    from huggingface_hub import hf_hub_download

    with blame_hub(f"{repo}/{name}", "the hub did not give it"):
        fetch = partial(hf_hub_download, repo, name, revision=revision, local_dir=folder, tqdm_class=bars(shown))
        return Path(str(retried(fetch)))


class Repository:
    """One that does not exist yet is empty."""

    def __init__(self, repo: str, public: bool) -> None:
        from huggingface_hub import HfApi, RepoFile

        check_repo(repo)
        self._api = HfApi()
        self._public = public
        self.revision = None
        self._files = dict[str, RepoFile]()
        self._sums = dict[str, str]()
        with blame_hub(repo, "the hub did not say whose it is"):
            self.name = repo if "/" in repo else retried(lambda: self._api.get_full_repo_name(repo))
        try:
            with blame_hub(self.name, "the hub did not list it"):
                info = retried(lambda: self._api.model_info(self.name))
                listing = retried(lambda: list(self._api.list_repo_tree(self.name, revision=info.sha)))
        except Missing:
            return
        self._refuse_public(info.private)
        self.revision = info.sha
        self._files = {file.path: file for file in listing if isinstance(file, RepoFile)}

    def __contains__(self, name: str) -> bool:
        return name in self._files

    @cached_property
    def report(self) -> Report | None:
        if REPORT not in self:
            return None
        with tempfile.TemporaryDirectory() as folder:
            return read_report(self._small(REPORT, Path(folder)), f"{self.name}/{REPORT}")

    @cached_property
    def card(self) -> Card | None:
        if CARD not in self:
            return None
        with tempfile.TemporaryDirectory() as folder:
            return Card.parse(read_text(self._small(CARD, Path(folder))), f"{self.name}/{CARD}")

    @cached_property
    def ours(self) -> dict[str, str]:
        """The checksums of the files that a release put there, and that nobody has replaced since."""
        if self.report is None:
            return {}
        models = {name: sha for file in self.report.listed if self._is_whole(file) for name, sha in file.sha256.items()}
        listed = self.report.imatrix | self.report.texts | self.report.licence_files | models
        return {name: sha for name, sha in listed.items() if self.holds(name, sha)}

    def holds(self, name: str, sha256: str) -> bool:
        """The hub knows the checksum of a large file. A small model is taken at its report's word."""
        if (file := self._files.get(name)) is None:
            return False
        if file.lfs:
            return file.lfs.sha256 == sha256
        if name.endswith(".gguf"):
            return bool(self.report and self.report.checksums.get(name) == sha256)
        if name not in self._sums:
            with tempfile.TemporaryDirectory() as folder:
                self._sums[name] = sha256_of(self._small(name, Path(folder)))
        return self._sums[name] == sha256

    def has_all_of(self, file: FileReport) -> bool:
        return bool(file.sha256) and file.sha256.items() <= self.ours.items()

    def refuse_foreign(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self and not (self.report if name in DOCUMENTS else name in self.ours):
                raise InputError(f"{self.name}/{name}: not from this release; say --force to replace it")

    def unlisted_models(self, listed: Iterable[str]) -> list[str]:
        return sorted(name for name in self._files.keys() - self.ours.keys() - {*listed} if name.endswith(".gguf"))

    def commit(
        self, files: Mapping[str, tuple[Path, str]], texts: Mapping[str, str], removed: list[str], message: str
    ) -> None:
        """`files` has each one's path and checksum. It is refused if the repository has changed meanwhile."""
        from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete

        with blame_hub(self.name, "the upload failed, and the same command will go on with it"):
            added = [CommitOperationAdd(name, path) for name, (path, _) in files.items()]
            for operation, (path, sha256) in zip(added, files.values(), strict=True):
                if operation.upload_info.sha256.hex() != sha256:
                    raise InputError(f"{path}: it has changed since it was validated, so nothing is uploaded")
            if self.revision is None:
                retried(lambda: self._api.create_repo(self.name, private=not self._public, exist_ok=True))
                self._refuse_public(retried(lambda: self._api.model_info(self.name)).private)
            added += [CommitOperationAdd(name, text.encode()) for name, text in texts.items()]
            operations: list[CommitOperation] = [*added, *map(CommitOperationDelete, removed)]
            create = partial(self._api.create_commit, commit_message=message, parent_commit=self.revision)
            retried(lambda: create(self.name, operations))
        log.info("uploaded %d files to %s, and removed %d", len(added), self.name, len(removed))

    def _is_whole(self, file: FileReport) -> bool:
        """False only if its shards are all there, with other sizes than they were given."""
        sizes = [self._files[name].size for name in file.sha256 if name in self]
        return len(sizes) < len(file.sha256) or sum(sizes) == file.bytes

    def _small(self, name: str, folder: Path) -> Path:
        return download(self.name, name, folder, self.revision, shown=False)

    def _refuse_public(self, is_private: bool | None) -> None:
        if not (self._public or is_private):
            raise InputError(f"{self.name}: the repository exists and is public; say --public to publish to it")
