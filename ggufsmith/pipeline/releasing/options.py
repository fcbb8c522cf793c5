"""A release's options, checked before any model is opened."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from ggufsmith.checks.programs import Programs
from ggufsmith.checks.quality import checked_bound
from ggufsmith.core.errors import InputError
from ggufsmith.core.files import StrPath, read_text
from ggufsmith.defaults import EFFORTS
from ggufsmith.pipeline.job import find_effort
from ggufsmith.pipeline.output import listed
from ggufsmith.pipeline.overrides import read_template
from ggufsmith.publishing.card import compiled
from ggufsmith.publishing.report import Choices, Effort
from ggufsmith.quant.planning.recipe import Rule

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    labels: list[str]  # none for a recipe alone
    effort: Effort
    text: Path | None
    chunks: int | None
    context: int | None
    parse_special: bool
    imatrix: Path | None
    rules: list[Rule]
    recipe: Path | None
    for_gpu: bool
    eval_text: Path
    eval_chunks: int | None
    max_kld: float | None
    programs: Programs | None
    split_max_size: int | None
    choices: Choices  # None for what was not given, and empty for what is taken back
    device: str
    max_disk: int | None  # for the release's folder

    @property
    def measures_kinds(self) -> bool:
        return self.eval_chunks is None

    @property
    def inputs(self) -> list[Path]:
        return [path for path in (self.text, self.imatrix, self.recipe, self.eval_text) if path]


def effort_and_imatrix(effort: str | None, imatrix: StrPath | None) -> tuple[Effort, Path | None]:
    found = cast(Effort, find_effort(effort or ("tuned" if imatrix is None else "fast")))
    if imatrix is not None and EFFORTS[found].tunes:
        log.warning("%s is not used: the effort %s gathers fuller statistics from the text", imatrix, found)
    return found, Path(imatrix) if imatrix is not None and not EFFORTS[found].tunes else None


def storable_bound(max_kld: float | None) -> float | None:
    """JSON has no infinity."""
    bound = checked_bound(max_kld)
    return None if bound is None else min(float(bound), sys.float_info.max)


def read_choices(
    name: str | None, override_kv: str | Sequence[str], chat_template: StrPath | None, card_template: StrPath | None
) -> Choices:
    check_name(name)
    card = None if card_template is None else read_text(Path(card_template)) if str(card_template) else ""
    if card:
        compiled(card, str(card_template))
    chat = None if chat_template is None else read_template(Path(chat_template)) if str(chat_template) else ""
    return Choices(name, list(filter(None, listed(override_kv))) if listed(override_kv) else None, chat, card)


def check_name(name: str | None) -> None:
    if name is not None and not (name.isprintable() and any(map(str.isalnum, name)) and not {"/", "\\"} & {*name}):
        raise InputError(f"the name {name!r} is not a plain name for files")
