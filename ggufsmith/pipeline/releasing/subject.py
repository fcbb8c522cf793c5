"""A source as a release presents it: its name, its keys and its licence, and the digests that tell when they change."""

import hashlib
import logging
from dataclasses import asdict, dataclass, replace
from functools import cached_property

from ggufsmith.convertor.card import loadable_name
from ggufsmith.convertor.lineage import LICENCE_FIELDS, Lineage, lineage_of, telling_name
from ggufsmith.convertor.location import SMALL_FILES
from ggufsmith.core.errors import InputError
from ggufsmith.core.files import fingerprint, sha256_of
from ggufsmith.core.hub_files import repo_and_revision
from ggufsmith.core.model import Model, Value
from ggufsmith.core.progress import progress
from ggufsmith.core.threads import parallel_map
from ggufsmith.core.vocabulary import TEMPLATE_KEY
from ggufsmith.pipeline.overrides import parse_overrides, with_metadata
from ggufsmith.publishing.folder import labels_sha256
from ggufsmith.publishing.report import Choices, Labelling, Origin, Report
from ggufsmith.source import Source, plain_name, weights_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Original:
    """The source, before any choice of the publisher's."""

    source: Source
    is_hashed: bool = True  # a dry run needs no digest unless there are files to compare with

    @cached_property
    def model(self) -> Model:
        return weights_of(self.source, full_precision=True)

    @cached_property
    def lineage(self) -> Lineage:
        return lineage_of(self.source.conversion) if self.source.conversion else Lineage({}, [], [])

    @property
    def name(self) -> str:
        conversion = self.source.conversion
        return plain_name(telling_name(conversion, self.lineage)) if conversion else self.source.name

    @property
    def place(self) -> tuple[str | None, str | None]:
        """On the hub."""
        if conversion := self.source.conversion:
            return conversion.location.hub_id, conversion.location.revision
        return repo_and_revision(self.model.files[0])

    @cached_property
    def weights_sha256(self) -> str:
        """Of the converted tensors, so it is the same however the source stores them."""
        tensors = self.model.tensors
        tasks = [(name, rows) for name in sorted(tensors) for rows in tensors[name].row_slices() if self.is_hashed]

        def digest(task: tuple[str, slice]) -> str:
            advance(1)
            return hashlib.sha256(tensors[task[0]].read(task[1]).tobytes()).hexdigest()

        with progress("hash the source", len(tasks)) as advance:
            shapes = sorted((name, tensor.shape, tensor.type.name) for name, tensor in tensors.items())
            return fingerprint(shapes, parallel_map(digest, tasks))

    @cached_property
    def sha256(self) -> str:
        """Of all that a check compares a file with."""
        if self.source.conversion is None:
            return fingerprint(self.weights_sha256, labels_sha256(self.model))
        small = {path for path in self.model.files if path.name != "README.md" and any(map(path.match, SMALL_FILES))}
        return fingerprint(self.weights_sha256, sorted(map(sha256_of, small)))


@dataclass(frozen=True)
class Subject:
    original: Original
    name: str
    choices: Choices
    model: Model  # with the keys that every file gets
    overrides: dict[str, Value]

    @staticmethod
    def of(original: Original, given: Choices, earlier: Report | None, force: bool) -> "Subject":
        choices = _with_remembered(given, earlier.choices if earlier else Choices())
        keys = {**original.model.metadata, **_general_keys(original, choices, earlier)}
        model = replace(original.model, metadata=keys)
        overrides = parse_overrides(choices.override_kv or [], model.metadata)
        overrides |= {TEMPLATE_KEY: choices.chat_template} if choices.chat_template else {}
        model = with_metadata(model, {**model.metadata, **overrides}) if overrides else model
        return Subject(original, _name(original, given, choices, earlier, force), choices, model, overrides)

    @cached_property
    def origin(self) -> Origin:
        start = self.model.architecture + "."
        original = self.original
        keys = {
            key.removeprefix(start): f"{value:.6g}" if isinstance(value, float) else str(value)
            for key, value in self.model.metadata.items()
            if key.startswith(start) and not key.endswith(".context_length")
        }
        file = original.model.files[0].name if original.place[0] and not original.source.conversion else None
        return Origin(original.name, *original.place, original.weights_sha256, keys, file)

    @cached_property
    def labelling(self) -> Labelling:
        return Labelling(labels_sha256(self.model), shared_labels(self.name, self.model, self.choices), None)

    @property
    def imatrix_name(self) -> str:
        return f"{self.name}.imatrix"

    def file_name(self, label: str) -> str:
        return f"{self.name}-{label}.gguf"


def shared_labels(name: str, model: Model, choices: Choices) -> str:
    templates = {key: value for key, value in model.metadata.items() if key.startswith(TEMPLATE_KEY)}
    return fingerprint(name, choices.name, choices.override_kv, templates)


def _with_remembered(given: Choices, earlier: Choices) -> Choices:
    for key, value in asdict(earlier).items():
        if value and getattr(given, key) is None:
            log.info("--%s is as an earlier run gave it", key.replace("_", "-"))
            given = replace(given, **{key: value})
    return Choices(**{key: value or None for key, value in asdict(given).items()})


def _name(original: Original, given: Choices, choices: Choices, earlier: Report | None, force: bool) -> str:
    """Links to a release on the hub last, whatever its source's folder is called on this machine."""
    name = plain_name(choices.name or original.name)
    if earlier is None or not earlier.files:
        return name
    sources = [file.making.source for file in earlier.files]
    names = {plain_name(given.name or original.name), original.source.name}
    is_named_alike = bool(names & {earlier.name, *(source.name for source in sources)})
    is_same = is_named_alike or any(source.weights_sha256 == original.weights_sha256 for source in sources)
    if not (is_same or force):
        cause = f"give --name {earlier.name} if this is its next version, or else another folder and repository"
        raise InputError(f"{original.model.source}: the release is of {earlier.name}, another model; {cause}")
    return earlier.name if is_same and not choices.name and any(file.repo for file in earlier.files) else name


def _general_keys(original: Original, choices: Choices, earlier: Report | None) -> dict[str, Value]:
    """A licence that was inherited once is kept, also where its base is out of reach."""
    lineage = original.lineage
    own = original.model.metadata
    is_same = earlier and any(file.making.source.weights_sha256 == original.weights_sha256 for file in earlier.files)
    licence = earlier.licence if earlier and is_same and "license" not in lineage.fields else lineage.fields
    stated = {"general." + name.replace("_", "."): licence.get(name) for name in LICENCE_FIELDS}
    keys: dict[str, Value] = {key: value for key, value in stated.items() if isinstance(value, str) and key not in own}
    if lineage.bases and "general.base_model.count" not in own:
        keys["general.base_model.count"] = len(lineage.bases)
        for index, base in enumerate(lineage.bases):
            keys[f"general.base_model.{index}.name"] = base.rpartition("/")[2]
            keys[f"general.base_model.{index}.repo_url"] = f"https://huggingface.co/{base}"
    if name := choices.name or (original.name != original.source.name and original.name):
        keys["general.name"] = loadable_name(name)
    return keys
