"""What a long job keeps in its workspace, so that it can go on after a kill."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ggufsmith.core.files import read_json, read_text
from ggufsmith.core.model import Floats, Ints, Model, Tensor, Type
from ggufsmith.core.progress import show_progress
from ggufsmith.core.reader import read_gguf
from ggufsmith.core.staging import saving, sync
from ggufsmith.core.writer import write_gguf
from ggufsmith.quant.rounding.imatrix import Entry, Imatrix
from ggufsmith.quant.rounding.imatrix_files import read_imatrix, to_model

Losses = dict[str, dict[Type, float]]


@dataclass(frozen=True)
class Saved:
    folder: Path

    def imatrix(self, model: Model, chunks: Ints, dataset: str) -> Imatrix:
        """Collects what has not been collected yet."""
        from ggufsmith.runtime.passes.imatrix import collect_imatrix

        path = self.folder / ".imatrix"
        start = read_imatrix(path) if path.exists() else Imatrix({}, [dataset], 0, chunks.shape[1])
        return collect_imatrix(model, chunks, start, self.keep_imatrix)

    def keep_imatrix(self, imatrix: Imatrix) -> None:
        self._write(".imatrix", to_model(imatrix))

    @property
    def own_text_path(self) -> Path:
        return self.folder / ".own-text"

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
        self, unfinished_files: Sequence[Path], done: int, streams: Mapping[str, Floats], imatrix: Imatrix
    ) -> None:
        """`imatrix` is the last layer's alone."""
        for path in unfinished_files:
            sync(path)
        self._write(f".imatrix.{done - 1}", to_model(imatrix))
        tensors = {name: Tensor.from_floats(x) for name, x in streams.items()}
        self._write(".layers", Model({"layers": done, "files": [path.name for path in unfinished_files]}, tensors))

    def _write(self, name: str, model: Model) -> None:
        with saving(self.folder / name) as unfinished, show_progress(False):
            write_gguf(model, unfinished)
