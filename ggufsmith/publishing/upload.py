"""Keeps a release's folder and its repository on the hub as one release, whichever has changed."""

import logging
from dataclasses import asdict, replace
from pathlib import Path

from ggufsmith.core.errors import InputError
from ggufsmith.publishing.card import as_uploaded, generated_card, with_edits
from ggufsmith.publishing.documents import documents, write_documents
from ggufsmith.publishing.folder import Folder
from ggufsmith.publishing.merging import Card, merged
from ggufsmith.publishing.report import PLOT, SUMS, Choices, FileReport, Report, Upload
from ggufsmith.publishing.repository import Repository

log = logging.getLogger(__name__)


def catch_up(folder: Folder, hub: Repository) -> None:
    """Takes what the hub has into the folder's record. No model is downloaded, and nothing is written yet."""
    if not folder.force:
        hub.refuse_foreign([SUMS, PLOT])
    ours = folder.report
    theirs = hub.report
    there = [replace(file, repo=hub.name) for file in theirs.listed if hub.has_all_of(file)] if theirs else []
    if ours is None:
        if theirs:
            folder.report = _with_companions(replace(theirs, files=there, generated_card="", upload=None), folder, hub)
        return

    files = [file for own in ours.files if (file := _as_it_stands(own, there, folder, hub))]
    listed = {file.preset for file in files if file.is_listed}
    report = replace(ours, files=files + [file for file in there if file.preset not in listed])
    if theirs:
        if not (folder.force or is_same_model(ours, theirs)):
            raise InputError(f"{hub.name}: holds a release of {theirs.name}, not {ours.name}; say --force to add to it")
        before = ours.upload.choices if ours.upload and ours.upload.repo == hub.name else Choices()
        changed = {key: value for key, value in asdict(ours.choices).items() if value != getattr(before, key)}
        name = ours.name if "name" in changed else theirs.name
        report = replace(report, name=name, choices=replace(theirs.choices, **changed), texts=theirs.texts | ours.texts)
        report = replace(report, licence_files=ours.licence_files or theirs.licence_files)
        if not (ours.imatrix and all(folder.has(name, sha) for name, sha in ours.imatrix.items())):
            report = replace(report, imatrix=theirs.imatrix, imatrix_making=theirs.imatrix_making)
    folder.report = _with_companions(report, folder, hub)


def is_same_model(ours: Report, theirs: Report) -> bool:
    """By a name, or else by its weights."""
    names = [{report.name, *(file.making.source.name for file in report.files)} for report in (ours, theirs)]
    weights = [{file.making.source.weights_sha256 for file in report.files} for report in (ours, theirs)]
    return bool(names[0] & names[1] or (weights[0] & weights[1]) - {None})


def upload(folder: Folder, repo: str, public: bool) -> None:
    """One commit, after which the hub holds what the card lists, and whatever is not ours."""
    if not any(file.passed for file in folder.record.files):
        log.warning("no file passed, so nothing is uploaded")
        return
    catch_up(folder, hub := Repository(repo, public))
    own = folder.record
    files = [replace(file, repo=hub.name if file.passed or file.repo == hub.name else None) for file in own.files]
    report = replace(own, files=files)
    licences = {name: sha for name, sha in report.licence_files.items() if name in hub.ours or name not in hub}
    licences |= folder.checksums([path for name in licences if (path := folder.path / name).is_file()])
    wanted = report.checksums | licences
    missing = {name: sha for name, sha in wanted.items() if hub.ours.get(name) != sha}
    if not folder.force:
        hub.refuse_foreign(name for name, sha in missing.items() if not hub.holds(name, sha))

    generated = generated_card(report, hub.name)
    card = _card_of_both(generated, folder, hub)
    report = replace(report, generated_card=str(generated))
    report = replace(report, upload=Upload(hub.name, report.choices, str(generated), str(card)))
    texts = documents(report, card)
    removed = sorted(hub.ours.keys() - wanted.keys()) + [PLOT] * (PLOT in hub and PLOT not in texts)
    added = [file.preset for file in report.listed if file.sha256.keys() & missing.keys()]
    paths = _paths(folder, own, list(missing))
    message = f"Add {', '.join(added)}" if added else "Update the card"
    hub.commit({name: (paths[name], sha) for name, sha in missing.items()}, texts, removed, message)
    if others := hub.unlisted_models(wanted):
        log.warning("%s also holds %s, which is not ours and stays", hub.name, ", ".join(others))
    write_documents(folder, report, texts)


def _as_it_stands(own: FileReport, there: list[FileReport], folder: Folder, hub: Repository) -> FileReport | None:
    """None if the hub's file of that preset takes its place, or if it is nowhere any more."""
    theirs = next((file for file in there if file.preset == own.preset), None)
    if theirs and theirs.sha256 == own.sha256:
        return replace(own, repo=hub.name) if own.validation else own
    was_sent = own.repo == hub.name
    if theirs and own.is_listed and (was_sent or not _may_replace(own, theirs, folder)):
        folder.outdate(own, keep=own.making != theirs.making)
        return None
    if was_sent and not folder.seems_here(own):
        log.warning("%s is neither here nor on the hub, and leaves the release", own.preset)
        return None
    return replace(own, repo=None) if was_sent else own


def _may_replace(own: FileReport, theirs: FileReport, folder: Folder) -> bool:
    """A file that was made without a look at the hub does not displace a better one there."""
    ours = own.making
    other = theirs.making
    is_alike = other.source.weights_sha256 is None or ours.source.is_like(other.source)
    is_worse = is_alike and other.is_better_than(ours)
    if is_worse and not folder.force:
        log.warning("the hub's %s is better than this one, and stays; say --force to replace it", own.preset)
    return (folder.force or not is_worse) and bool(own.repo or folder.seems_here(own))


def _with_companions(report: Report, folder: Folder, hub: Repository) -> Report:
    """Only those that are here or on the hub, and only the texts that a file was made or measured on."""

    def kept(checksums: dict[str, str]) -> dict[str, str]:
        return {name: sha for name, sha in checksums.items() if hub.ours.get(name) == sha or folder.has(name, sha)}

    used = {name for file in report.files for name in file.texts}
    texts = {name: sha256 for name, sha256 in kept(report.texts).items() if name in used}
    licences = {n: sha for n, sha in report.licence_files.items() if n in hub or (folder.path / n).is_file()}
    return replace(report, imatrix=kept(report.imatrix), texts=texts, licence_files=licences)


def _card_of_both(generated: Card, folder: Folder, hub: Repository) -> Card:
    """Each side's edits are first carried over to the new text. They are then merged from the last upload's."""
    report = folder.record
    last = folder.record.upload
    here = with_edits(generated, folder.card(), report)
    there = with_edits(generated, hub.card, hub.report)
    if not (last and last.repo == hub.name and hub.card):
        return merged(generated, here, there, keep_both=True)
    return merged(as_uploaded(generated, last), here, there, keep_both=True)


def _paths(folder: Folder, report: Report, names: list[str]) -> dict[str, Path]:
    """A file that only another repository has is brought from there."""
    paths = {name: folder.path / name for name in names}
    for file in report.files:
        if file.passed and file.repo and file.sha256.keys() & paths.keys() and not folder.seems_here(file):
            paths |= zip(file.sha256, folder.fetch(file.repo, file.sha256), strict=True)
    return paths
