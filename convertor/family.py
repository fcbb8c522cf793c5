"""What a model family declares, and the parts that families share."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from ggufsmith.convertor.checkpoint import Checkpoint
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.reshape import same_bytes
from ggufsmith.core.model import Tensor, Value

Keys = dict[str, Value]
Tensors = Iterator[tuple[str, Tensor]]


@dataclass(frozen=True)
class Family:
    model_type: str  # in config.json
    architecture: str  # in GGUF
    classes: tuple[str, ...]  # of transformers
    prefix: str  # of the base model's tensor names
    defaults: Mapping[str, object]  # of the config class
    keys: Callable[[Config], Keys]  # without the architecture's prefix
    tensors: Callable[[Config, Checkpoint], Tensors]
    dropped: Mapping[str, str] = field(default_factory=dict)  # tensor name pattern: reason


def embeddings(config: Config, checkpoint: Checkpoint, name: str, width: int) -> Tensors:
    """A tied head is left out, whichever of the two names it was saved under."""
    shape, head_name = (config.size("vocab_size"), width), "lm_head.weight"
    tied = config.get("tie_word_embeddings")
    table = checkpoint.take(checkpoint.first_of(name, head_name) if tied else name, *shape)
    yield "token_embd.weight", table
    if not tied or head_name in checkpoint:
        head = checkpoint.take(head_name, *shape)
        if not (tied and same_bytes(head, table)):  # transformers too unties a head that differs
            yield "output.weight", head
