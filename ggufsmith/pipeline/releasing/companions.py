"""What is released beside the models: the imatrix, the texts and the licence."""

import shutil
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ggufsmith.core.files import read_text, sha256_of
from ggufsmith.data import EVALUATION_TEXT
from ggufsmith.defaults import EFFORTS
from ggufsmith.pipeline.job import Job
from ggufsmith.pipeline.releasing.plan import Plan
from ggufsmith.publishing.folder import Folder
from ggufsmith.publishing.report import Making, OwnTextUsed
from ggufsmith.quant.rounding.imatrix import Imatrix, file_name
from ggufsmith.quant.rounding.imatrix_files import read_imatrix, write_imatrix

_MOVING = "imatrix"


@dataclass(frozen=True)
class Importance:
    """The release has one imatrix: that of the files made last, unless the one before covers more of the same text."""

    plan: Plan
    folder: Folder
    job: Job

    def offer(self) -> None:
        """`fast` need not collect what the release already has."""
        asked = self.plan.calibration
        stored = self._stored()
        is_alike = asked.text and stored and stored.calibration == asked
        if not EFFORTS[self.job.effort].tunes and is_alike and (path := self._here()):
            self.job.saved.keep_imatrix(read_imatrix(path))

    def ship(self) -> None:
        record = self.folder.record
        name = self.plan.subject.imatrix_name
        stored = self._stored()
        if not (guided := [step for step in self.plan.steps if step.making.calibration]):
            return
        asked = self.plan.calibration
        repo = next((file.repo for file in record.files if file.repo), None)
        is_covered = stored and stored.calibration and stored.calibration.covers(asked)
        is_given = asked.imatrix_sha256 in record.imatrix.values()
        serves = is_given or (stored and (is_covered or all(step.action != "make" for step in guided)))
        is_needed = name not in record.imatrix or any(step.action != "keep" for step in guided)
        if serves and (path := self._here()):
            self._replace(path, record.imatrix_making)
        elif serves and repo and not is_needed:
            return
        elif serves and repo and (path := self.folder.fetch_if_there(repo, record.imatrix)):
            self._replace(path, record.imatrix_making)
        elif imatrix := self.job.importance:
            unfinished = self.job.saved.folder / name
            datasets = list(map(file_name, imatrix.datasets))
            write_imatrix(replace(imatrix, datasets=datasets), unfinished)
            self._replace(unfinished, Making(self.plan.subject.origin, "fast", asked, []))

    def _stored(self) -> Making | None:
        making = self.folder.record.imatrix_making
        return making if making and making.source.is_like(self.plan.subject.origin) else None

    def _here(self) -> Path | None:
        return _imatrix_path(self.folder)

    def _replace(self, source: Path, making: Making | None) -> None:
        target = self.folder.path / self.plan.subject.imatrix_name
        old = self._here()
        if source != target:
            (sha256,) = self.folder.checksums([source]).values()
            if old and old != source:
                old.unlink()
            moving = source.replace(self.folder.hidden_file(_MOVING))
            self.folder.save(replace(self.folder.record, imatrix={target.name: sha256}, imatrix_making=making))
            moving.replace(target)


def shipped_imatrix(folder: Folder) -> Imatrix | None:
    return read_imatrix(path) if (path := _imatrix_path(folder)) else None


def offer_own_text(plan: Plan, folder: Folder, job: Job) -> None:
    """The model need not write what the release already has."""
    for file in folder.record.files:
        is_alike = file.making.calibration == plan.calibration and file.making.source.is_like(plan.subject.origin)
        if is_alike and (text := file.own_text) and folder.has(text.shipped_name, text.sha256):
            job.saved.own_text(partial(read_text, folder.path / text.shipped_name, newline=""))


def ship_own_text(folder: Folder, job: Job) -> OwnTextUsed:
    tokens = job.own_text.tokens
    used = OwnTextUsed(sha256_of(job.saved.own_text_path), tokens)
    if not folder.has(used.shipped_name, used.sha256):
        folder.refuse_foreign([used.shipped_name], [])
        _copy(job.saved.own_text_path, folder, used.shipped_name)
    folder.save(replace(folder.record, texts=folder.record.texts | {used.shipped_name: used.sha256}))
    return used


def ship_texts(plan: Plan, folder: Folder) -> None:
    """Each text that a file was made or measured on, if it is to hand, and no other."""
    record = folder.record
    to_hand = {sha256_of(path): path for path in (EVALUATION_TEXT, plan.options.eval_text)}
    used = {name: sha256 for file in record.listed for name, sha256 in file.texts.items()}
    texts = {name: sha256 for name, sha256 in used.items() if sha256 in to_hand or name in record.texts}
    for name, sha256 in record.texts.items():
        if name not in texts and folder.has(name, sha256):
            (folder.path / name).unlink()
    for name, sha256 in texts.items():
        if sha256 in to_hand and not folder.has(name, sha256):
            folder.refuse_foreign([name], [])
            _copy(to_hand[sha256], folder, name)
    folder.save(replace(record, texts=texts))


def ship_licence(plan: Plan, folder: Folder) -> None:
    """A licence file that the publisher has changed, or put there, stays."""
    record = folder.record
    files = plan.subject.original.lineage.licence_files
    if not files:
        return
    checksums = {path.name: sha256_of(path) for path in files}
    for name, sha256 in record.licence_files.items():
        if checksums.get(name) != sha256 and folder.has(name, sha256):
            (folder.path / name).unlink()
    for path in files:
        if not (folder.path / path.name).exists():
            _copy(path, folder, path.name)
    folder.save(replace(record, licence_files=checksums))


def _copy(source: Path, folder: Folder, name: str) -> None:
    shutil.copyfile(source, unfinished := folder.hidden_file("draft"))
    unfinished.replace(folder.path / name)


def _imatrix_path(folder: Folder) -> Path | None:
    for name, sha256 in folder.record.imatrix.items():
        for path in (folder.path / name, folder.hidden / _MOVING):
            if folder.holds(path, sha256):
                return path
    return None
