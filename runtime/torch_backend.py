"""The back end for GPUs. Activations stay in host memory, and the device holds one layer's weights."""

import importlib
from typing import Any

import numpy as np

from ggufsmith.core.errors import InputError
from ggufsmith.core.memory import new_floats
from ggufsmith.core.model import Floats, Tensor
from ggufsmith.core.threads import parallel_map, slices
from ggufsmith.quant.algebra import Held
from ggufsmith.quant.codec import decode
from ggufsmith.quant.formats import FORMATS
from ggufsmith.runtime.backend import Attention

_QUERIES = 1024  # whose scores are held at once


class Torch:
    """Both a `Backend` and an `Algebra`."""

    def __init__(self, device: str) -> None:
        try:
            self.torch: Any = importlib.import_module("torch")
        except ImportError:
            raise InputError(f"the device {device} needs torch: install ggufsmith[torch]") from None
        try:
            self.device = self.torch.zeros(1, device=device).device
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"torch cannot use the device {device}: {str(error).splitlines()[0]}") from error

    def put(self, x: Floats) -> Held:
        return self.torch.from_numpy(np.require(x, requirements=["C", "W"])).to(self.device)

    def get(self, x: Held) -> Floats:
        result: Floats = x.contiguous().cpu().numpy()
        return result

    def pack(self, tensor: Tensor) -> "_Product":
        weights = self.torch.empty(tensor.rows, tensor.columns, device=self.device)
        parallel_map(
            lambda rows: weights[rows].copy_(self.put(decode(tensor.read(rows), tensor.type))), tensor.row_slices()
        )
        return _Product(self, weights, FORMATS[tensor.type].block if tensor.type in FORMATS else 0)

    def attend(self, q: Floats, k: Floats, v: Floats, how: Attention, out: Floats) -> None:
        torch, kv_heads, first = self.torch, k.shape[1] // how.head_size, 0
        # (KV heads, heads that share one, rows, head size)
        queries, keys, values = (
            self.put(a).view(len(a), kv_heads, -1, how.head_size).permute(1, 2, 0, 3) for a in (q, k, v)
        )
        seen = torch.arange(0, device=self.device)  # the row at each position
        for count, past in how.segments.tolist() * (len(q) // how.length):
            seen = torch.cat([seen[:past], torch.arange(first, first + count, device=self.device)])
            places = torch.arange(past + count, device=self.device)
            for part in slices(count, _QUERIES):
                rows = slice(first + part.start, first + part.stop)
                scores = how.scale * queries[:, :, rows] @ keys[:, :, seen].mT
                if how.cap:
                    scores = how.cap * torch.tanh(scores / how.cap)
                back = places[past:][part, None] - places
                scores.masked_fill_((back >= how.window) | ((back < 0) & how.causal), -torch.inf)
                out[rows] = self.get((scores.softmax(-1) @ values[:, :, seen]).permute(2, 0, 1, 3).flatten(1))
            first += count

    def invert_root(self, h: Floats) -> bool:
        root, failed = self.torch.linalg.cholesky_ex(self.put(h))
        if not failed:
            identity = self.torch.eye(len(h), device=self.device)
            h[:] = self.get(self.torch.linalg.solve_triangular(root, identity, upper=False))
        return not failed

    def times_upper(self, x: Floats, upper: Held, transposed: bool) -> None:
        x[:] = self.get(self.put(x) @ (upper.T if transposed else upper))

    def subtract_product(self, x: Held, a: Floats, b: Held, first: int) -> None:
        x[:, first:] -= self.put(a[:, : len(b)]) @ b[:, first:]


class _Product:
    def __init__(self, backend: Torch, weights: Held, block: int) -> None:
        self._backend, self._weights, self._block = backend, weights, block

    def __call__(self, x: Floats) -> Floats:
        out = new_floats(len(x), len(self._weights))
        self._backend.torch.from_numpy(out).copy_(self._inputs(x) @ self._weights.T)
        return out

    def add_product(self, x: Floats, out: Floats, rows: int) -> None:
        out[:, :rows] += self._backend.get(self._inputs(x) @ self._weights[:rows].T)

    def _inputs(self, x: Floats) -> Held:
        """A quantized matrix meets inputs rounded to 8 bits, as it does in llama.cpp."""
        held = self._backend.put(x)
        if not self._block:
            return held
        blocks = held.view(len(x), x.shape[1] // self._block, self._block)
        unit = blocks.abs().amax(-1, keepdim=True) / 127
        levels = (blocks * (1 / unit.clamp(min=1e-30))).round()
        return (levels * (unit.half() if self._block == 32 else unit)).view(x.shape)
