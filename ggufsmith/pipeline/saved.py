"""What a long job keeps in its workspace, so that it can go on after a kill."""

import json
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ggufsmith.core.files import read_json, read_text
from ggufsmith.core.model import Ints, Model, Tensor, Type
from ggufsmith.core.progress import show_progress
from ggufsmith.core.reader import read_gguf
from ggufsmith.core.staging import saving, sync
from ggufsmith.core.threads import parallel_map
from ggufsmith.core.writer import write_gguf
from ggufsmith.quant.rounding.imatrix import Entry, Imatrix
from ggufsmith.quant.rounding.imatrix_files import read_imatrix, to_model

Losses = dict[str, dict[Type, float]]


_IMATRIX = ".imatrix"
_OWN_TEXT = ".own-text"
_QUICK_SAVE = 1.0  # seconds
_WORK_BETWEEN_SAVES = 20  # times what the last one took, unless it was quick


@dataclass
class Saved:
    folder: Path
    _next_save: float = 0.0  # of the layers, by the monotonic clock

    def branch(self, name: str) -> "Saved":
        """A folder inside, for a part of the job that runs elsewhere. It starts with the text and the imatrix."""
        with saving(self.folder / f".{name}") as mark:  # so that the workspace outlasts an interruption
            mark.touch()
        (branch := Saved(self.folder.absolute() / name)).folder.mkdir(exist_ok=True)
        branch.learn_from(self)
        return branch

    def learn_from(self, other: "Saved") -> None:
        for name in (_IMATRIX, _OWN_TEXT):
            if (other.folder / name).exists() and not (self.folder / name).exists():
                with saving(self.folder / name) as unfinished:
                    shutil.copyfile(other.folder / name, unfinished)

    def imatrix(self, model: Model, chunks: Ints, dataset: str) -> Imatrix:
        """Collects what has not been collected yet."""
        from ggufsmith.runtime.passes.imatrix import collect_imatrix

        path = self.folder / _IMATRIX
        start = read_imatrix(path) if path.exists() else Imatrix({}, [dataset], 0, chunks.shape[1])
        return collect_imatrix(model, chunks, start, self.keep_imatrix)

    def keep_imatrix(self, imatrix: Imatrix) -> None:
        self._write(_IMATRIX, to_model(imatrix))

    @property
    def own_text_path(self) -> Path:
        return self.folder / _OWN_TEXT

    def own_text(self, write: Callable[[], str]) -> str:
        if not self.own_text_path.exists():
            text = write()
            with saving(self.own_text_path) as unfinished:
                unfinished.write_bytes(text.encode())
        return read_text(self.own_text_path)

    def losses(self, measure: Callable[[], Losses]) -> Losses:
        if not (path := self.folder / ".losses").exists():
            text = json.dumps(
                {name: {type.name: loss for type, loss in row.items()} for name, row in measure().items()}
            )
            with saving(path) as unfinished:
                unfinished.write_text(text)
        return {name: {Type[type]: loss for type, loss in row.items()} for name, row in read_json(path).items()}

    def forget_layers(self) -> None:
        """Call it before writing a file anew: what was saved of the earlier one no longer holds."""
        (self.folder / ".layers").unlink(missing_ok=True)

    def layers(self, unfinished_files: Sequence[Path]) -> tuple[int, Mapping[str, Tensor], dict[str, Entry]] | None:
        """How many layers of these files are tuned, the residual streams after them, and their imatrix."""
        if not all(path.exists() for path in (self.folder / ".layers", *unfinished_files)):
            return None
        state = read_gguf(self.folder / ".layers")
        if state.get("files", list) != [path.name for path in unfinished_files]:
            return None
        done = state.get("layers", int)
        entries = dict[str, Entry]()
        for layer in range(done):
            entries |= read_imatrix(self.folder / f".imatrix.{layer}").entries
        return done, state.tensors, entries

    def keep_layers(
        self, unfinished_files: Sequence[Path], done: int, streams: Callable[[], Mapping[str, Tensor]], imatrix: Imatrix
    ) -> None:
        """`imatrix` is the last layer's alone. Streams are not saved so often that it would slow the job."""
        self._write(f".imatrix.{done - 1}", to_model(imatrix))
        if (start := time.monotonic()) < self._next_save:
            return
        parallel_map(sync, unfinished_files)
        self._write(".layers", Model({"layers": done, "files": [path.name for path in unfinished_files]}, streams()))
        if (seconds := time.monotonic() - start) > _QUICK_SAVE:
            self._next_save = start + (1 + _WORK_BETWEEN_SAVES) * seconds

    def _write(self, name: str, model: Model) -> None:
        with saving(self.folder / name) as unfinished, show_progress(False):
            write_gguf(model, unfinished)
