"""A release's folder: its record, and the files that the record names.

A file's place follows its state: hidden until it is checked, then under its own name, or with `.failed` after it.
While a run lasts, the record too is hidden. The record is written before a file moves, and files are
known by their checksums, so a kill between the two loses nothing.
"""

import shutil
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from ggufsmith.core.errors import InputError, blame
from ggufsmith.core.files import read_text, sha256_of
from ggufsmith.core.gguf_format import MAGIC
from ggufsmith.core.marks import OF_TENSORS
from ggufsmith.core.model import Model
from ggufsmith.core.shards import read_model
from ggufsmith.core.staging import check_output, publish, sync, workspace, workspace_of
from ggufsmith.core.threads import parallel_map
from ggufsmith.core.writer import keys_sha256
from ggufsmith.display import to_json
from ggufsmith.publishing.merging import Card
from ggufsmith.publishing.report import CARD, DOCUMENTS, REPORT, Checksums, FileReport, Report
from ggufsmith.publishing.repository import download
from ggufsmith.publishing.stored import read_report

FAILED = ".failed"
STALE = ".stale"


def labels_sha256(model: Model) -> str:
    return keys_sha256({key: value for key, value in model.metadata.items() if not key.startswith(OF_TENSORS)})


@contextmanager
def open_folder(path: Path, force: bool = False) -> Iterator["Folder"]:
    """One process holds it at a time. Nothing is written to it until `save`."""
    check_output(path / REPORT, [])
    with workspace(path / "record"), blame(path, OSError):
        yield Folder(path, force)


class Folder:
    def __init__(self, path: Path, force: bool) -> None:
        self.path = path
        self.force = force
        self.hidden = path / ".unchecked.part"
        self.workspace = path / "release"  # as `staging.workspace` takes it
        self._sums = dict[tuple[int, ...], str]()
        self._outdated = list[tuple[FileReport, bool]]()  # to go at the next save, and whether to be kept as stale
        if self.hidden.is_symlink():
            raise InputError(f"{self.hidden}: a link, where a working folder should be")
        self.report = self._read()
        self._has_documents = self.report is not None

    @property
    def record(self) -> Report:
        assert self.report is not None
        return self.report

    def finished_report(self) -> Report:
        return read_report(self.path / REPORT)

    def card(self) -> Card | None:
        """The publisher's, if a run has written one."""
        if not ((path := self.path / CARD).exists() and self.report and self.report.generated_card != ""):
            return None
        return Card.parse(read_text(path), str(path))

    def checksums(self, paths: list[Path]) -> Checksums:
        """Each file is read once, however often it is moved."""

        def of(path: Path) -> str:
            status = path.stat()
            if (key := (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)) not in self._sums:
                self._sums[key] = sha256_of(path)
            return self._sums[key]

        return dict(zip((path.name for path in paths), parallel_map(of, paths), strict=True))

    def holds(self, path: Path, sha256: str) -> bool:
        return path.is_file() and self.checksums([path])[path.name] == sha256

    def has(self, name: str, sha256: str) -> bool:
        return self.holds(self.path / name, sha256)

    def find(self, file: FileReport) -> list[Path] | None:
        """Its shards, if they are all here and unchanged."""

        def find_one(name: str) -> Path | None:
            places = (self._place(file, name), self.hidden / name, workspace_of(self.workspace) / name)
            return next((path for path in places if self.holds(path, file.sha256[name])), None)

        paths = [path for path in parallel_map(find_one, file.sha256) if path]
        return paths if paths and len(paths) == len(file.sha256) else None

    def seems_here(self, file: FileReport) -> bool:
        """Without reading it."""
        paths = [self._place(file, name) for name in file.sha256]
        is_in_place = all(path.is_file() for path in paths) and sum(p.stat().st_size for p in paths) == file.bytes
        return is_in_place or self.find(file) is not None

    def opened(self, file: FileReport) -> Model:
        """It is downloaded if only the hub has it. Shards open only side by side, under their own names."""
        if not (paths := self.find(file) or (file.repo and self.fetch(file.repo, file.sha256))):
            raise InputError(f"{self.path / next(iter(file.sha256))}: it was changed or removed during the release")
        if paths != [self.path / name for name in file.sha256]:
            paths = [path.replace(self.hidden_file(name)) for name, path in zip(file.sha256, paths, strict=True)]
        return replace(read_model(paths[0]), source=paths[0].name)

    def fetch(self, repo: str, checksums: Checksums) -> list[Path]:
        paths = [download(repo, name, self.hidden_file("downloads")) for name in checksums]
        if self.checksums(paths) != checksums:
            raise InputError(f"{repo}/{paths[0].name}: no longer what was uploaded; give --upload to catch up with it")
        return paths

    def fetch_if_there(self, repo: str, checksums: Checksums) -> Path | None:
        """For one file that can also be made again."""
        with suppress(InputError):
            return self.fetch(repo, checksums)[0] if checksums else None
        return None

    def refuse_foreign(self, names: Iterable[str], inputs: list[Path]) -> None:
        """Before any work. A file of ours that is damaged may be replaced."""
        for name in names:
            check_output(path := self.path / name, inputs)
            if path.exists() and not (self.force or self._is_ours(path)):
                raise InputError(f"{path}: not from this release; move it, or say --force to replace it")

    def outdate(self, file: FileReport, keep: bool) -> None:
        self._outdated.append((file, keep))

    def save(self, report: Report) -> None:
        for file, keep in self._outdated:
            self._remove(file, keep)
        self.report = report
        self._outdated = []
        self.write(REPORT, to_json(report) + "\n", self.hidden)

    def add(self, made: Mapping[str, tuple[FileReport, list[Path]]]) -> None:
        """Takes in files that are yet to be checked, by preset."""
        parallel_map(sync, [path for _, unfinished_files in made.values() for path in unfinished_files])
        kept = [file for file in self.record.files if file.validation or file.preset not in made]
        self.save(replace(self.record, files=[*(file for file, _ in made.values()), *kept]))
        for _, unfinished_files in made.values():
            publish(unfinished_files, self.hidden)

    def gather(self) -> None:
        """Takes in the files that a kill left recorded, but still in the workspace."""
        for file in self.record.files:
            if file.validation is None and (paths := self.find(file)):
                for path in paths:
                    path.replace(self.hidden_file(path.name))

    def settle(self, before: FileReport, checked: FileReport) -> None:
        """Gives a file its verdict. One that fails displaces a good one only if that is of another source."""
        assert checked.validation is not None
        paths = self.find(before)
        kept = []
        source = checked.validation.source_sha256
        assert paths is not None
        for old in self.record.files:
            if old.preset != checked.preset or old == before:
                kept += [old] if old != before else []
            elif old.sha256 == checked.sha256:
                checked = replace(checked, repo=old.repo)
                self._remove(old, False, spare=paths)
            elif checked.passed or not old.is_listed:
                self._remove(old, False, spare=paths)
            else:
                is_stale = old.validation and old.validation.source_sha256 != source
                if is_stale:
                    self._remove(old, True, spare=paths)
                kept += [old] if old.repo or not is_stale else []
        if paths != [self._place(checked, name) for name in checked.sha256]:
            for name, path in zip(checked.sha256, paths, strict=True):
                path.replace(self.hidden_file(name))
                self._place(checked, name).unlink(missing_ok=True)
                (self.path / (name + FAILED)).unlink(missing_ok=True)
        self.save(replace(self.record, files=[checked, *kept]))
        self._put_in_place(checked)

    def drop(self, file: FileReport) -> None:
        self._remove(file, False)
        self.save(replace(self.record, files=[other for other in self.record.files if other != file]))

    def write(self, name: str, text: str, folder: Path | None = None) -> None:
        (unfinished := self.hidden_file("draft")).write_bytes(text.encode(errors="replace"))
        sync(unfinished)
        unfinished.replace((folder or self.path) / name)

    def finish(self) -> None:
        """The hidden record becomes the report."""
        for file in self.record.files:
            if any((self.hidden / name).exists() for name in file.sha256):
                self._put_in_place(file)
        (self.hidden / REPORT).replace(self.path / REPORT)
        shutil.rmtree(self.hidden)
        self._has_documents = True

    def free(self, presets: Container[str]) -> None:
        """Deletes those of their files that the hub has, or that failed. The record keeps them."""
        for file in self.record.files:
            if file.preset in presets and (file.repo or not file.passed):
                self._remove(file, keep_as_stale=False)

    def bytes(self) -> int:
        return _bytes_in(self.path)

    def workspace_bytes(self) -> int:
        return _bytes_in(workspace_of(self.workspace))

    def _read(self) -> Report | None:
        path = next((path for path in (self.hidden / REPORT, self.path / REPORT) if path.exists()), None)
        try:
            return None if path is None else read_report(path)
        except InputError:
            if not self.force or (path and b'"ggufsmith_version"' in path.read_bytes()[:200]):
                raise
            return None

    def hidden_file(self, name: str) -> Path:
        self.hidden.mkdir(exist_ok=True)
        return self.hidden / name

    def _place(self, file: FileReport, name: str) -> Path:
        return self.hidden / name if file.validation is None else self.path / (name if file.passed else name + FAILED)

    def _put_in_place(self, file: FileReport) -> None:
        """The first shard arrives last, so that a part never opens."""
        for name, path in reversed(list(zip(file.sha256, self.find(file) or [], strict=False))):
            if not (place := self._place(file, name)).exists():
                path.replace(place)

    def _remove(self, file: FileReport, keep_as_stale: bool, spare: Iterable[Path] = ()) -> None:
        is_damaged = self._is_damaged(file)
        for name, sha256 in file.sha256.items():
            path = self._place(file, name)
            if path not in spare and path.is_file() and (is_damaged or self.holds(path, sha256)):
                path.replace(self.path / (name + STALE)) if keep_as_stale else path.unlink()

    def _is_ours(self, path: Path) -> bool:
        if self.report is None:
            return False
        if path.name in DOCUMENTS:
            return self._has_documents
        if sha256 := (self.report.imatrix | self.report.texts).get(path.name):
            return self.holds(path, sha256)
        known = (*self.report.files, *(file for file, _ in self._outdated))
        files = [file for file in known if path.name in file.sha256]
        return any(self.holds(path, f.sha256[path.name]) or (f.passed and self._is_damaged(f)) for f in files)

    def _is_damaged(self, file: FileReport) -> bool:
        """Cut short, or with bytes changed in place. One that opens with other keys or types is somebody's work."""
        here = {path: sha for name, sha in file.sha256.items() if (path := self._place(file, name)).is_file()}
        if not (changed := [path for path, sha in here.items() if not self.holds(path, sha)]):
            return False
        size = sum(path.stat().st_size for path in here)
        try:
            return labels_sha256(read_model(changed[0])) == file.labelling.keys_sha256 and size == file.bytes
        except InputError:
            return size == file.bytes or (size < file.bytes and all(map(_starts_as_gguf, changed)))


def _starts_as_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return MAGIC.startswith(file.read(len(MAGIC)))


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
