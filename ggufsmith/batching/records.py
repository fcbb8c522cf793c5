"""What a batch keeps in `DIR/.batch`: which model owns each folder, and its files' stamps after the last run.

Only a release's report says what is finished. The stamps spare a look at it, and at the source, if nothing was touched.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggufsmith.batching.jobs import ModelJob
from ggufsmith.core.errors import InputError
from ggufsmith.core.files import fingerprint, read_json, stamp_of
from ggufsmith.core.staging import staged, workspace
from ggufsmith.source import model_name, plain_name

RECORD_VERSION = 1


@dataclass(frozen=True)
class Record:
    folder: Path  # of the release
    owner: str  # a fingerprint of the model's id or path

    def is_untouched(self, key: str) -> bool:
        stored = self.stored()
        with suppress(InputError):
            if stored.get("key") == key and isinstance(stamps := stored.get("stamps"), dict):
                return all(stamp_of(self.folder / name) == stamp for name, stamp in stamps.items())
        return False

    def keep(self, key: str | None) -> None:
        stamps = {path.name: stamp_of(path) for path in sorted(self.folder.glob("[!.]*")) if key and path.is_file()}
        with staged(self._path) as unfinished:
            unfinished.write_text(
                json.dumps({"version": RECORD_VERSION, "owner": self.owner, "key": key, "stamps": stamps})
            )

    def stored(self) -> dict[str, Any]:
        """A damaged record counts as none."""
        with suppress(InputError):
            return read_json(self._path)
        return {}

    @property
    def _path(self) -> Path:
        return self.folder.parent / ".batch" / f"{self.folder.name.lower()}.json"


def claim_folders(jobs: list[ModelJob], output: Path, dry_run: bool) -> list[Record]:
    """A folder for each job, named after its model. It never takes one that another model's release is in."""
    records = dict[str, Record]()
    with workspace(output / ".batch" / "names"):
        for job in jobs:
            path = Path(job.model)
            given = job.settings.get("name")
            whole = path.resolve() if path.exists() else path
            owner = fingerprint(str(whole))
            name = model_name(path) if path.is_file() else plain_name(re.split("[@:]", whole.name)[0])
            given = given and plain_name(given.replace("{name}", name))
            for choice in (
                [given] if given else [name, plain_name(f"{whole.parent.name}--{name}"), f"{name}-{owner[:8]}"]
            ):
                stored = (record := Record(output / choice, owner)).stored()
                if choice.lower() not in records and (given or stored.get("owner", owner) == owner):
                    break
            else:
                raise InputError(f"{job.model}: the folder {choice} is taken; give each model a `name` of its own")
            if stored.get("owner") != owner and not dry_run:
                record.keep(None)
            records[choice.lower()] = record
    return list(records.values())
