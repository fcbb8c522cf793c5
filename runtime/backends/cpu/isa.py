"""The runtime's kernels, as built for this processor."""

from typing import TYPE_CHECKING

from ggufsmith.core.cpu import load_kernels

__all__ = ["kernels"]

if TYPE_CHECKING:
    from ggufsmith.runtime.backends.cpu import _kernels as kernels
else:
    kernels = load_kernels("runtime.backends.cpu")
