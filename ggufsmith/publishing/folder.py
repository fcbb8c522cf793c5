"""A release's folder: what may be kept from an earlier release, and what may be replaced."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from ggufsmith.core.errors import InputError
from ggufsmith.core.files import sha256_of
from ggufsmith.core.staging import check_output
from ggufsmith.core.threads import parallel_map
from ggufsmith.display import to_json
from ggufsmith.publishing.card import MARK, model_card
from ggufsmith.publishing.plot import plot_svg, plotted
from ggufsmith.publishing.report import CARD, PLOT, REPORT, SUMS, Report, read_report

_MARKS = {REPORT: '"ggufsmith_version"', CARD: MARK}


def check_folder(folder: Path, names: Iterable[str], inputs: list[Path]) -> None:
    for name in (*names, REPORT, CARD, PLOT, SUMS):
        check_output(folder / name, inputs)
    for name in (REPORT, CARD, PLOT, SUMS):
        if (path := folder / name).exists() and not (
            _MARKS[name].encode() in path.read_bytes() if name in _MARKS else (folder / REPORT).exists()
        ):
            raise InputError(f"{path}: not from a release, and would be overwritten; choose another folder")


def earlier_report(folder: Path) -> Report | None:
    return read_report(folder / REPORT) if (folder / REPORT).exists() else None


def checksums_of(paths: list[Path]) -> dict[str, str]:
    return dict(zip((path.name for path in paths), parallel_map(sha256_of, paths), strict=True))


def is_intact(folder: Path, checksums: Mapping[str, str]) -> bool:
    paths = [folder / name for name in checksums]
    return bool(paths) and all(path.is_file() for path in paths) and checksums_of(paths) == checksums


def documents(report: Report, repo: str | None = None) -> dict[str, str]:
    """The texts that go with the files, by name. The report is first, since it marks the folder as a release."""
    sums = "".join(f"{sha256}  {name}\n" for name, sha256 in report.checksums.items())
    texts = {REPORT: to_json(report) + "\n", SUMS: sums, CARD: model_card(report, repo)}
    return texts | ({PLOT: plot_svg(report)} if plotted(report) else {})


def write_documents(report: Report, folder: Path, scratch: Path) -> None:
    for name, text in (texts := documents(report)).items():
        (scratch / name).write_bytes(text.encode())
        (scratch / name).replace(folder / name)
    if PLOT not in texts:
        (folder / PLOT).unlink(missing_ok=True)
