from dataclasses import dataclass
from pathlib import Path

from ggufsmith.core.files import StrPath, check_output
from ggufsmith.core.threads import use_threads
from ggufsmith.display import printable
from ggufsmith.runtime.importance import collect_imatrix
from ggufsmith.source import CALIBRATION_TEXT, chunks_for, open_source, weights_of
from ggufsmith.stages.output import save


@dataclass(frozen=True)
class ImatrixFile:
    path: Path
    entries: int
    chunks: int
    tokens: int

    def __str__(self) -> str:
        return f"{printable(str(self.path))}: {self.entries} tensors, from {self.chunks} chunks ({self.tokens} tokens)"


def imatrix(
    model: StrPath,
    output: StrPath,
    text_file: StrPath | None = None,
    *,
    chunks: int | None = None,
    context: int | None = None,
    adapter_base: StrPath | None = None,
    threads: int | None = None,
) -> ImatrixFile:
    """Write an importance matrix in llama.cpp's GGUF form, from the bundled text by default."""
    with use_threads(threads):
        source, path, text = (
            weights_of(open_source(model, adapter_base)),
            Path(output),
            Path(text_file or CALIBRATION_TEXT),
        )
        check_output(path, [*source.files, text])
        ids = chunks_for(source, text, context, chunks)
        collected = collect_imatrix(source, ids, text.name)
        save(collected.to_model(), path, "write")
    return ImatrixFile(path, len(collected.entries), len(ids), ids.size)
