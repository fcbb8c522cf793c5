"""What a model family declares."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ggufsmith.convertor.config import Config
from ggufsmith.convertor.vocab.settings import Dialect
from ggufsmith.convertor.weights.checkpoint import Checkpoint
from ggufsmith.core.model import Tensor, Value

Keys = dict[str, Value]
Tensors = Iterator[tuple[str, Tensor]]


class Difference(NamedTuple):
    """A way in which llama.cpp computes something other than the source does."""

    text: str
    settings: Mapping[str, Any] = {}  # of the config, that make transformers do the same


@dataclass(frozen=True)
class Family:
    model_type: str  # in config.json
    architecture: str  # in GGUF
    classes: tuple[str, ...]  # of transformers, or of the checkpoint's own code
    keys: Callable[[Config], Keys]  # without the architecture's prefix
    tensors: Callable[[Config, Checkpoint], Tensors]
    defaults: Mapping[str, object]  # of the config class
    prefixes: tuple[str, ...] = ("model.",)  # of the base model's tensor names
    embedding: str = "embed_tokens.weight"
    standard_fields: Callable[[Config], Mapping[str, Any]] = lambda config: {}  # its own, under Llama's names
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")
    mtp_prefix: Callable[[Config], str] | None = None  # of the tensors of a multi-token prediction head
    mtp_sign: str = ""  # what follows that prefix in a name that no ordinary layer has
    mtp_loads: bool = True  # whether the oldest llama.cpp that is tested loads a file with that head
    dropped: Mapping[str, str] = field(default_factory=dict)  # tensor name pattern: reason
    differences: Callable[[Config], list[Difference]] = lambda config: []
    dialect: Dialect = field(default_factory=Dialect)
    is_encoder: bool = False
    sees_ahead: bool = True  # whether llama.cpp can run it with attention that is not causal
    needs_output: bool = False  # llama.cpp requires an output matrix even when it is tied
