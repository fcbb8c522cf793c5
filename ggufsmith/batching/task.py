"""One model's way through a batch: sorted out, fetched, released and uploaded."""

import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import ggufsmith
from ggufsmith.batching.jobs import FILE_SETTINGS, ModelJob, Settings
from ggufsmith.batching.records import Record
from ggufsmith.convertor.conversion import convert_checkpoint
from ggufsmith.convertor.location import cached_files, fetch_weights, is_cached, locate, pinned
from ggufsmith.convertor.weights.adapter import CONFIG as ADAPTER_CONFIG
from ggufsmith.core.errors import Gated, InputError, Missing, Unsupported
from ggufsmith.core.files import fingerprint, stamp_of
from ggufsmith.core.hub_files import find_hub_file, names_hub_file
from ggufsmith.core.shards import read_model
from ggufsmith.core.staging import workspace
from ggufsmith.defaults import RELEASE_PRESETS
from ggufsmith.pipeline.releasing.plan import DryRun
from ggufsmith.publishing.folder import open_folder
from ggufsmith.publishing.report import REPORT
from ggufsmith.publishing.upload import upload

log = logging.getLogger(__name__)

State = Literal["done", "unchanged", "planned", "failed", "unsupported", "gated", "missing"]
_STATES: dict[type, State] = {Unsupported: "unsupported", Gated: "gated", Missing: "missing"}


@dataclass(frozen=True)
class Outcome:
    model: str
    state: State
    reason: str
    folder: str | None  # within the batch's, if it holds a release
    revision: str | None


def run_release(source: str, folder: str, settings: Settings, threads: int | None) -> None:
    """What a worker runs. Its warnings would name local paths, and the report holds what they say."""
    logging.getLogger("ggufsmith").setLevel(logging.ERROR)
    ggufsmith.release(source, output=folder, threads=threads, **settings)


class Task:
    def __init__(self, job: ModelJob, record: Record, on_cluster: bool, drop_source: bool) -> None:
        self.job = job
        self._record = record
        self._source = job.model
        self._is_local = Path(job.model).exists()
        self._key = ""
        self._settings = dict(job.settings)
        if "{name}" in self._settings.get("name", ""):
            self._settings["name"] = record.folder.name
        if "upload" in self._settings:
            self._settings["upload"] = self._settings["upload"].replace("{name}", record.folder.name)
        self._on_cluster = on_cluster
        self._drops_source = drop_source
        self.outcome: Outcome | None = None

    def sort_out(self) -> None:
        """Gives an outcome unless there is work to do. It downloads no weights."""
        with self._contained():
            if names_hub_file(self._source):
                self._source = str(find_hub_file(self._source))
            elif not self._is_local:
                self._source = pinned(self._source)
            self._key = self._current_key()
            if self._record.is_untouched(self._key):
                self._end("unchanged", "up to date")
            elif not (Path(self._source).is_file() or names_hub_file(self._source)):
                convert_checkpoint(self._source, False, self._settings.get("adapter_base"))

    def plan(self) -> None:
        """A model on the hub is not downloaded for it."""
        with self._contained():
            if not self._is_local:
                return self._end("planned", f"release {', '.join(self._settings.get('presets', RELEASE_PRESETS))}")
            planned = ggufsmith.release(self._source, output=self._record.folder, dry_run=True, **self._settings)
            assert isinstance(planned, DryRun)
            self._end("planned", ", ".join(f"{file.action} {file.preset}" for file in planned.files))

    def complete(self, submit: Callable[[int, str, str, Settings], Any]) -> None:
        """`submit` takes the size of the weights and `run_release`'s arguments, and returns when it has run.

        A cluster's workers are not logged in to the hub, so their releases are uploaded from here.
        """
        folder = self._record.folder.absolute()
        repo = self._settings.get("upload")
        settings = self._settings | {"upload": None if self._on_cluster else repo}
        with self._contained():
            with self._fetched() as source:
                size, is_adapter = _outline_of(source, settings)
                key = self._key if self._is_local else self._current_key()  # which the download has changed
                try:
                    submit(size, str(source), str(folder), settings)
                except InputError as error:
                    raise type(error)(str(error).replace(str(source), self.job.model)) from error
            with open_folder(folder, self._settings.get("force", False)) as opened:
                if repo and self._on_cluster:
                    upload(opened, repo, self._settings.get("public", False))
                report = opened.record
                if report.passed and not is_adapter:  # whose base may change unseen
                    self._record.keep(key)
            made = ", ".join(file.preset for file in report.files) + (f"; uploaded to {repo}" if repo else "")
            self._end(*(("done", made) if report.passed else ("failed", "; ".join(report.failures()))))

    @property
    def _revision(self) -> str | None:
        return None if self._source is self.job.model else self._source.partition("@")[2].partition(":")[0]

    def _current_key(self) -> str:
        given = [Path(self._settings[key]) for key in FILE_SETTINGS if self._settings.get(key)]
        stamps = [(path.name, stamp_of(path)) for path in (*self._source_files(), *given)]
        return fingerprint(ggufsmith.__version__, self._revision, stamps, self.job.settings)

    def _source_files(self) -> list[Path]:
        if self._is_local:
            return _files_of(Path(self.job.model))
        return [] if names_hub_file(self._source) else cached_files(self._source)

    @contextmanager
    def _fetched(self) -> Iterator[Path | str]:
        """Only what the batch itself downloaded, into a folder of its own, is ever dropped."""
        if self._is_local:
            yield Path(self.job.model).absolute()
            return
        if self._settings.get("stream") and not names_hub_file(self._source):
            yield self._source
            return
        cache = self._record.folder.parent.absolute() / ".sources" / self._record.folder.name
        is_file = names_hub_file(self._source)
        private = self._on_cluster or (self._drops_source and (is_file or not is_cached(self._source)))
        with workspace(cache) if private else nullcontext():
            try:
                if is_file:
                    yield find_hub_file(self._source).download(cache if private else None)
                else:
                    fetch_weights(location := locate(self._source, cache if private else None))
                    yield location.folder
            except InputError:
                self._drop(cache)
                raise
            self._drop(cache)

    def _drop(self, cache: Path) -> None:
        if self._drops_source:
            shutil.rmtree(cache, ignore_errors=True)

    @contextmanager
    def _contained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # one model never stops the rest, even by a bug
            log.debug("%s failed", self.job.model, exc_info=True)
            cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            self._end(_STATES.get(type(error), "failed"), _without_paths(cause, self.job.model, self._source))

    def _end(self, state: State, reason: str) -> None:
        folder = self._record.folder
        name = folder.name if (folder / REPORT).exists() else None
        self.outcome = Outcome(self.job.model, state, reason, name, self._revision)


def _outline_of(source: Path | str, settings: Settings) -> tuple[int, bool]:
    """The size of a model that is here, or that is streamed, and whether it is an adapter."""
    if isinstance(source, Path):
        return sum(path.stat().st_size for path in _files_of(source)), (source / ADAPTER_CONFIG).exists()
    conversion = convert_checkpoint(source, adapter_base=settings.get("adapter_base"), stream=True)
    return sum(tensor.nbytes for tensor in conversion.model.tensors.values()), conversion.base != conversion.location


def _files_of(path: Path) -> list[Path]:
    if path.is_file():
        return list(read_model(path).files)
    return sorted(file for pattern in ("*", "[!.]*/*") for file in path.glob(pattern) if file.is_file())


def _without_paths(cause: str, *names: str) -> str:
    """A model's files go by their own names, and the list of families is left out."""
    cause = re.sub(r"\S*models--[^/\\]+[/\\]snapshots[/\\]\w+[/\\]?", "", cause)
    for name in names:
        cause = cause.removeprefix(f"{name}: ").replace(f"{Path(name)}{os.sep}", "")
    return " ".join(cause.partition("; known: ")[0].split())
