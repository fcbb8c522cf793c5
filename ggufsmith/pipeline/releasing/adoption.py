"""Fills in what ggufsmith 0.3.0 did not record, for those of its files that are of this very source."""

from dataclasses import replace
from functools import cache

from ggufsmith.core.files import sha256_of
from ggufsmith.data import CALIBRATION_TEXT
from ggufsmith.pipeline.releasing.subject import Original, Subject, shared_labels
from ggufsmith.publishing import version_2
from ggufsmith.publishing.report import Choices, FileReport, Making, Report


def adopted(report: Report, original: Original) -> Report:
    digest = cache(lambda: version_2.source_sha256(original.model.files))
    subject = cache(lambda: Subject.of(original, Choices(), None, False))

    def is_of_this_source(file: FileReport) -> bool:
        source = file.making.source
        if source.weights_sha256 is not None or file.validation is None:
            return False
        if file.validation.source_sha256 is None:  # it took a revision to say all
            return (source.hub_id, source.revision) == original.place
        return file.validation.source_sha256 == digest()

    def completed(making: Making) -> Making:
        if (calibration := making.calibration) and calibration.text:
            calibration = replace(calibration, bundled=calibration.text.sha256 == sha256_of(CALIBRATION_TEXT))
        return replace(making, source=replace(subject().origin, name=making.source.name), calibration=calibration)

    def with_history(file: FileReport) -> FileReport:
        assert file.validation is not None
        labelling = replace(file.labelling, shared=shared_labels(file.making.source.name, original.model, Choices()))
        validation = replace(file.validation, source_sha256=original.sha256)
        return replace(file, making=completed(file.making), labelling=labelling, validation=validation)

    files = [with_history(file) if is_of_this_source(file) else file for file in report.files]
    imatrix = report.imatrix_making
    if imatrix and imatrix.source.weights_sha256 is None and any(map(is_of_this_source, report.files)):
        imatrix = completed(imatrix)
    return replace(report, files=files, imatrix_making=imatrix)
