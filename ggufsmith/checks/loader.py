"""What llama.cpp would refuse or abort on, judged from the file alone."""

from collections.abc import Iterator

from ggufsmith.checks.check import Check
from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Model, Type
from ggufsmith.core.threads import parallel_map
from ggufsmith.core.vocabulary import KEY
from ggufsmith.quant.formats.codec import SUPPORTED, all_finite
from ggufsmith.runtime.architectures import can_run, network_for
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer

_LONGEST_NAME = 63


def check_loader(model: Model) -> Check:
    """The container's own rules were checked as it was read."""
    try:
        failure = next(_problems(model), None)
    except InputError as error:
        failure = str(error).removeprefix(model.source + ": ")
    if failure is None and not can_run(model):
        return Check("loader", "skipped", f"the container is sound, and {model.architecture} is not known in this form")
    return Check.of("loader", failure, "keys, vocabulary, tensor names, shapes and types")


def _problems(model: Model) -> Iterator[str]:
    for key, value in model.metadata.items():
        if not key:
            yield "a key is empty"
        if (
            key.startswith(KEY)
            and key.endswith("_token_id")
            and model.get(key, int) >= len(model.get(KEY + "tokens", list))
        ):
            yield f"{key} is {value}, which is past the vocabulary"
    for name, tensor in model.tensors.items():
        if len(name.encode(errors="surrogateescape")) > _LONGEST_NAME:
            yield f"the tensor name {name} is longer than {_LONGEST_NAME} bytes"
        if name.endswith(("_norm.weight", ".bias")) and tensor.type != Type.F32:
            yield f"{name} is {tensor.type.name}, and norms and biases must be F32"
    if can_run(model):
        network_for(model)
        Tokenizer(model)


def check_finite(model: Model) -> Check:
    known = {name: tensor for name, tensor in model.tensors.items() if tensor.type in SUPPORTED}
    tasks = [(name, rows) for name, tensor in known.items() for rows in tensor.row_slices()]
    finite = parallel_map(lambda task: all_finite(known[task[0]].read(task[1]), known[task[0]].type), tasks)
    wrong = next((name for (name, _), ok in zip(tasks, finite, strict=True) if not ok), None)
    read = f"{len(known)} of {len(model.tensors)} tensors read"
    return Check.of("finite weights", wrong and f"{wrong} holds NaN or infinite weights", read)
