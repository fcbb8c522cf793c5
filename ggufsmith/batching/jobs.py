"""From what a user names to one job for each model."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ggufsmith.checks.programs import Programs
from ggufsmith.checks.quality import checked_bound
from ggufsmith.convertor.weights.adapter import CONFIG as ADAPTER_CONFIG
from ggufsmith.core.errors import InputError, blame
from ggufsmith.core.files import read_text, stamp_of
from ggufsmith.core.hub import blame_hub, retried
from ggufsmith.pipeline.job import find_effort
from ggufsmith.pipeline.output import Output, listed, parse_size
from ggufsmith.pipeline.releasing.options import check_name
from ggufsmith.pipeline.releasing.targets import checked_labels
from ggufsmith.publishing.repository import check_repo
from ggufsmith.quant.planning.recipe import read_rules

Settings = dict[str, Any]

FILE_SETTINGS = ("text_file", "eval_file", "imatrix", "recipe", "chat_template", "card_template")
_KINDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("presets", "override_kv", "tensor_type"), (str, list, tuple)),
    **dict.fromkeys(FILE_SETTINGS, (str,)),
    **dict.fromkeys(("effort", "device", "upload", "name", "adapter_base", "llama_cpp"), (str,)),
    "max_kld": (float, int),
    **dict.fromkeys(("chunks", "eval_chunks", "context"), (int,)),
    **dict.fromkeys(("parse_special", "public", "force", "mtp", "for_gpu", "stream"), (bool,)),
    **dict.fromkeys(("split_max_size", "max_disk"), (int, str)),
}
_WORDS = {str: "text in quotes", int: "a whole number from 1 up", bool: "true or false", float: "a number"}
_FLAG_NAMES = {"type": "presets", "types": "presets", "file": "text_file"}
_COLLECTION = re.compile(r"(?:collection:|(?:https://[^/]+/)?collections/)([\w.-]+/[\w.-]+)/?")
_OWNER = re.compile(r"org:([\w.-]+)|([\w.-]+)/([\w.*-]*\*[\w.*-]*)")
_LARGEST_JOB_FILE = 16 << 20


@dataclass(frozen=True)
class ModelJob:
    model: str  # a hub id, or a path
    settings: Settings  # `release`'s options


def checked_settings(given: Mapping[str, Any], where: str, folder: Path) -> Settings:
    """Keys may be spelled as flags or as Python names, in any letter case. Paths start from `folder`."""
    settings: Settings = {}
    for spelling, value in given.items():
        key = _FLAG_NAMES.get(key := spelling.lower().replace("-", "_"), key)
        if key not in _KINDS:
            raise InputError(f"{where}: unknown setting {spelling!r}: choose from {', '.join(_KINDS)}")
        if type(value) not in _KINDS[key] or (type(value) is int and value < 1) or "\0" in str(value):
            raise InputError(f"{where}: {spelling} cannot be {value!r}: it takes {_WORDS[_KINDS[key][0]]}")
        try:
            settings[key] = _checked(key, value, folder)
        except InputError as error:
            raise InputError(f"{where}: {error}") from error
    return settings


def _checked(key: str, value: Any, folder: Path) -> Any:
    match key:
        case "presets":
            return checked_labels(value)
        case "override_kv":
            return list(map(str, listed(value)))
        case "tensor_type":
            read_rules(rules := list(map(str, listed(value))), None)
            return rules
        case "chat_template" | "card_template" if not value:
            return value
        case "imatrix":
            stamp_of(path := (folder / value).absolute())
            return str(path)
        case "effort":
            return find_effort(value)
        case "split_max_size":
            return Output.of("", value).limit.bytes
        case "max_disk":
            return parse_size(value)
        case "text_file" | "eval_file" | "recipe" | "chat_template" | "card_template":
            read_text(path := (folder / value).absolute())
            return str(path)
        case "adapter_base" if _exists(folder / value):
            return str((folder / value).absolute())
        case "llama_cpp":
            Programs.find(path := (folder / value).absolute())
            return str(path)
        case "max_kld":
            return checked_bound(float(value))
        case "upload":
            check_repo(value.replace("{name}", "name"))
        case "name":
            check_name(value)
    return value


def jobs_of(argument: str, flags: Settings, output: Path) -> Iterator[ModelJob]:
    """A model's own settings come first, then the flags, then a job file's defaults."""
    if (path := Path(argument)).suffix.lower() != ".toml" or path.is_dir():
        yield from (ModelJob(model, flags) for model in _models(argument, output))
        return
    with blame(path, OSError, tomllib.TOMLDecodeError, RecursionError, ValueError):
        if path.stat().st_size > _LARGEST_JOB_FILE:
            raise ValueError("a job file may hold 16 MB")
        tables = {key.lower(): value for key, value in tomllib.loads(read_text(path)).items()}
    defaults = tables.pop("defaults", {})
    entries = tables.pop("models", None) or tables.pop("model", None)
    if tables or not (isinstance(defaults, dict) and isinstance(entries, list) and entries):
        raise InputError(
            f"{path}: a job file holds a [defaults] table and one or more [[models]]"
            + (f", not {min(tables, default='')!r}" if tables else "")
        )
    shared = checked_settings(defaults, f"{path}, defaults", path.parent) | flags
    for number, entry in enumerate(entries, 1):
        own = {key.lower(): value for key, value in entry.items()} if isinstance(entry, dict) else {"model": entry}
        if not (isinstance(model := own.pop("model", None), str) and model) or "\0" in model:
            raise InputError(f"{path}, model {number}: needs a `model`: a hub id, a folder or a GGUF file")
        settings = shared | checked_settings(own, f"{path}, model {number}", path.parent)
        local = _exists(path.parent / model) or model.startswith(".")
        yield from (ModelJob(one, settings) for one in _models(str(path.parent / model) if local else model, output))


def _exists(path: Path) -> bool:
    with blame(path.name[:100], OSError):
        return path.exists()


def _models(argument: str, output: Path) -> list[str]:
    if _exists(path := Path(argument)):
        if path.is_file() or any((path / name).exists() for name in ("config.json", ADAPTER_CONFIG)):
            return [argument]
        with blame(path, OSError):
            return [str(child) for child in sorted(path.iterdir()) if _is_model(child, output)] or [argument]
    collection = _COLLECTION.fullmatch(argument)
    owner = _OWNER.fullmatch(argument)
    if not (collection or owner):
        return [argument]
    from huggingface_hub import HfApi

    with blame_hub(argument, "the hub did not list it"):
        if collection:
            items = retried(lambda: HfApi().get_collection(collection[1])).items
            found = [item.item_id for item in items if item.item_type == "model"]
        elif owner:
            ids = sorted(model.id for model in retried(lambda: list(HfApi().list_models(author=owner[1] or owner[2]))))
            found = [model for model in ids if fnmatchcase(model.partition("/")[2].lower(), (owner[3] or "*").lower())]
    if not found:
        raise InputError(f"{argument}: the hub lists no model there")
    return found


def _is_model(path: Path, output: Path) -> bool:
    later_shard = re.search(r"-(?!00001)\d{5}-of-\d{5}$", path.stem)
    is_file = path.suffix.lower() == ".gguf" and not later_shard
    return not path.name.startswith(".") and (is_file or (path.is_dir() and path.resolve() != output.resolve()))
