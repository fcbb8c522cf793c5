"""Where a checkpoint comes from, and the licence that comes with it."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ggufsmith.convertor.card import is_hub_id, read_card
from ggufsmith.convertor.conversion import Conversion
from ggufsmith.convertor.location import LICENCE_FILES, Location, locate
from ggufsmith.core.errors import InputError
from ggufsmith.core.files import read_optional_json

log = logging.getLogger(__name__)

LICENCE_FIELDS = ("license", "license_name", "license_link")
_INHERITED = ("language",)
_MOST_ANCESTORS = 4
_DOCUMENT = re.compile(r"(?!.*\.(py|json|bin|safetensors|gguf|imatrix)$)\w[\w.+-]*")
_CHECKPOINT = re.compile(r"(?i)(?:checkpoint|ckpt|step|epoch)[-_]?(\d+)")
_NAMELESS = re.compile(r"(?i)((final|best|last|merged|saved|lora|peft|adapter|model|checkpoint|output|result)s?[-_]?)+")


@dataclass(frozen=True)
class Lineage:
    fields: dict[str, Any]  # of its card's front matter, with what it inherits
    bases: list[str]  # hub ids
    licence_files: list[Path]


def lineage_of(conversion: Conversion) -> Lineage:
    """A checkpoint has the licence and its files from the nearest ancestor that has them, unless it states another."""
    place = conversion.location
    parent = None if conversion.base == conversion.location else conversion.base
    fields = read_card(place.folder / "README.md")[0]
    files = licence_files(place.folder)
    bases = _stated_bases(place)
    for generation in range(_MOST_ANCESTORS):
        is_complete = "license" in fields and bool(files)
        if is_complete and (generation or (bases and not parent) or place.hub_id):
            break
        if (ancestor := parent or _parent(place, "license" in fields)) is None:
            break
        bases = [ancestor.hub_id] if ancestor.hub_id and not generation else bases
        place = ancestor
        parent = None
        theirs = read_card(ancestor.folder / "README.md")[0]
        if fields.get("license", theirs.get("license")) != theirs.get("license"):
            break
        fields = {key: theirs[key] for key in (*LICENCE_FIELDS, *_INHERITED) if key in theirs} | fields
        files = files or licence_files(place.folder)
    return Lineage(fields, bases, files)


def licence_files(folder: Path) -> list[Path]:
    """They are published, so a link that leads out of the folder, other than within the hub's cache, is left out."""
    link = str(read_card(folder / "README.md")[0].get("license_link", ""))
    linked = [folder / link] if re.fullmatch(r"\w[\w.+-]*\.(txt|md|pdf)", link) and link != "README.md" else []
    homes = (folder.resolve(), folder.resolve().parent.parent / "blobs")
    found = {*linked, *(path for pattern in LICENCE_FILES for path in folder.glob(pattern))}
    return sorted(p for p in found if p.is_file() and p.resolve().parent in homes and _DOCUMENT.fullmatch(p.name))


def inherited_card(origin: Location) -> str:
    """For a model that was loaded from there, and may have been trained since."""
    fields = read_card(origin.folder / "README.md")[0]
    return f"---\n{yaml.safe_dump(fields | ({'base_model': origin.hub_id} if origin.hub_id else {}))}---\n"


def telling_name(conversion: Conversion, lineage: Lineage) -> str:
    """A trainer's `run/checkpoint-500` is named after its base and its run, as in `Base-run-500`."""
    place = conversion.location
    if place.hub_id or not ((step := _CHECKPOINT.fullmatch(place.name)) or _NAMELESS.fullmatch(place.name)):
        return place.name
    base = conversion.base.name if conversion.base != place else "".join(lineage.bases[:1]).rpartition("/")[2]
    if not step:
        return "-".join(filter(None, (base, place.name)))
    run = place.folder.absolute().parent.name
    return "-".join(filter(None, ("" if base.lower() in run.lower() else base, run, step[1])))


def _stated_bases(place: Location) -> list[str]:
    stated = read_card(place.folder / "README.md")[0].get("base_model", [])
    names = [stated] if isinstance(stated, str) else stated
    return [name for name in names if is_hub_id(name) and name != place.hub_id and not Path(name).exists()]


def _parent(place: Location, is_licensed: bool) -> Location | None:
    """As its card names it, or else as the trainer left it in the config. A merge of several has none."""
    loaded_from = read_optional_json(place.folder / "config.json").get("_name_or_path")
    name, *others = _stated_bases(place) or [loaded_from if isinstance(loaded_from, str) else ""]
    if others or name in ("", place.hub_id):
        return None
    if place.hub_id and (not is_hub_id(name) or Path(name).exists()):  # a stranger's path means nothing here
        return None
    try:
        parent = locate(name, files=("README.md", *LICENCE_FILES))
    except InputError as error:
        log.log(logging.DEBUG if is_licensed else logging.WARNING, "no licence is inherited: %s", error)
        return None
    return parent if parent.hub_id or (parent.folder / "config.json").is_file() else None
