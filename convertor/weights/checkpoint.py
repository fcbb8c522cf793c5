"""A checkpoint's tensors, and the account of what became of each."""

import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from ggufsmith.convertor.weights.files import Stored
from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Tensor

log = logging.getLogger(__name__)


class Checkpoint:
    """Hands out tensors by name, without the prefixes that wrappers give them, and remembers which are left."""

    def __init__(self, files: Iterable[Mapping[str, Stored]], source: str, prefixes: Iterable[str]) -> None:
        self.source = source
        self._prefixes = re.compile(f"^(?:{'|'.join(map(re.escape, ['module.', '_orig_mod.', *prefixes]))})+")
        self.left: dict[str, Stored] = {}
        for file in files:
            for name, stored in file.items():
                if self.left.setdefault(self.short(name), stored) is not stored:
                    raise InputError(f"{stored.path}: the tensor {name} is stored twice")

    def __contains__(self, name: str) -> bool:
        return name in self.left

    def short(self, name: str) -> str:
        return self._prefixes.sub("", name)

    def first_of(self, *names: str) -> str:
        """The spelling that this checkpoint uses for a tensor."""
        return next((name for name in names if name in self), names[0])

    def rows_of(self, name: str) -> int | None:
        stored = self.left.get(name)
        return stored.shape[0] if stored and stored.shape else None

    def take(self, name: str, *shape: int) -> Tensor:
        """Without a shape, any will do."""
        stored = self._pop(name, shape)
        if stored.tensor is None:
            raise InputError(f"{stored.path}: the tensor {name} is {stored.dtype} {stored.shape}, not floats")
        return stored.tensor

    def take_packed(self, name: str, *shape: int) -> Tensor:
        stored = self._pop(name, shape)
        if stored.packed is None:
            raise InputError(f"{stored.path}: the tensor {name} is {stored.dtype} {stored.shape}, not bytes")
        return stored.packed

    def _pop(self, name: str, shape: tuple[int, ...]) -> Stored:
        if (stored := self.left.pop(name, None)) is None:
            raise InputError(f"{self.source}: the tensor {name} is missing")
        if shape and stored.shape != shape:
            raise InputError(f"{stored.path}: the tensor {name} is {stored.shape}, and the config implies {shape}")
        return stored

    def put(self, name: str, tensor: Tensor, path: Path) -> None:
        self.left[name] = Stored(path, tensor.type.name, tensor.shape, tensor)

    def drop(self, prefixes: tuple[str, ...], reason: str) -> None:
        """For a rule that depends on the config, as those given to `settle` do not."""
        for name in [name for name in self.left if name.startswith(prefixes)]:
            del self.left[name]
            log.debug("dropped %s: %s", name, reason)

    def settle(self, dropped: Mapping[str, str]) -> None:
        """Every tensor that nobody took must match a pattern that says why it is dropped."""
        for name, stored in self.left.items():
            reason = next((why for pattern, why in dropped.items() if re.fullmatch(pattern, name)), None)
            if reason is None:
                raise InputError(f"{stored.path}: the tensor {name} has no place in this architecture")
            log.debug("dropped %s: %s", name, reason)
