"""The texts that go with a release's files."""

from dataclasses import replace

from ggufsmith.display import to_json
from ggufsmith.publishing.card import as_uploaded, generated_card, groups_of, is_plotted, with_edits
from ggufsmith.publishing.folder import Folder
from ggufsmith.publishing.merging import Card
from ggufsmith.publishing.plot import plot_svg
from ggufsmith.publishing.report import CARD, PLOT, REPORT, SUMS, Report


def documents(report: Report, card: Card) -> dict[str, str]:
    sums = "".join(f"{sha256}  {name}\n" for name, sha256 in sorted(report.checksums.items()))
    plot = {PLOT: plot_svg(groups_of(report)[0].files)} if is_plotted(report) else {}
    return {SUMS: sums, **plot, CARD: str(card), REPORT: to_json(report) + "\n"}


def write_documents(folder: Folder, report: Report, texts: dict[str, str]) -> None:
    for name in (name for name in texts if name != REPORT):
        folder.write(name, texts[name])
    if PLOT not in texts:
        (folder.path / PLOT).unlink(missing_ok=True)
    folder.save(report)
    folder.finish()


def renew_documents(folder: Folder) -> None:
    """A card that was deleted comes back with the edits that it was last uploaded with."""
    report = folder.record
    card = folder.card()
    last = folder.record.upload
    generated = generated_card(report, last.repo if last else None)
    if card is None and last:
        card = as_uploaded(generated, last)
    else:
        card = with_edits(generated, card, report if report.generated_card is not None else folder.finished_report())
    report = replace(report, generated_card=str(generated))
    write_documents(folder, report, documents(report, card))
