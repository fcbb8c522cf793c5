from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ggufsmith.core.errors import InputError
from ggufsmith.core.files import StrPath, read_text
from ggufsmith.pipeline.loading import load
from ggufsmith.pipeline.output import listed
from ggufsmith.runtime.generation.generator import Completion, Prompt
from ggufsmith.runtime.generation.infill import infill_prompt
from ggufsmith.runtime.generation.sampling import Sampling
from ggufsmith.source import AnyModel


def run(
    model: AnyModel,
    prompt: str | None = None,
    *,
    text_file: StrPath | None = None,
    suffix: str | None = None,
    extra: Mapping[str, str] | Sequence[StrPath] = (),
    max_tokens: int | None = None,
    stop: str | Sequence[str] = (),
    ignore_eos: bool = False,
    context: int | None = None,
    on_text: Callable[[str], object] = len,
    adapter_base: StrPath | None = None,
    device: str = "cpu",
    threads: int | None = None,
    **sampling: Any,
) -> Completion:
    """Continue a prompt, or with a `suffix` fill in what lies between the two. `on_text` gets the text as it comes.

    `extra` is other files for an infill to see: their paths, or their texts by name. `sampling` takes `temp`,
    `top_k`, `top_p`, `min_p`, `repeat_penalty`, `frequency_penalty`, `presence_penalty`, `repeat_last_n` and `seed`.
    """
    if (prompt is None) == (text_file is None):
        raise InputError("give either a prompt or a text file")
    if extra and suffix is None:
        raise InputError("extra files are for an infill, which needs a suffix")
    text = read_text(Path(text_file)) if text_file else prompt or ""
    files = extra if isinstance(extra, Mapping) else {Path(p).name: read_text(Path(p)) for p in listed(extra)}
    generator = load(model, context, adapter_base, device, threads)
    if suffix is None:
        ids = generator.text_ids(text)
    else:
        ids = infill_prompt(generator.tokenizer, generator.model.source, text, suffix, list(files.items()))
    request = Prompt(ids, Sampling.of(generator.model, **sampling), max_tokens, listed(stop), ignore_eos)
    return generator.complete(request, lambda piece, tokens: on_text(piece))
