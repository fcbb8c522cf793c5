"""Files on the hub, read by ranges and never stored."""

import threading
from collections.abc import Callable
from functools import lru_cache
from urllib.parse import urlsplit

import numpy as np

from ggufsmith.core.errors import InputError
from ggufsmith.core.hub import blame_hub, retried
from ggufsmith.core.memory import available_memory
from ggufsmith.core.model import Bytes

BLOCK = 8 << 20  # bytes in one request
_CACHE_SHARE = 1 / 8  # of the free memory
_EXPIRED = (401, 403)  # a signed address does, after some time
_PATIENCE = 60  # seconds


class _Block:
    """Threads that want it at once fetch it once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._data: bytes | None = None

    def get(self, fetch: Callable[[], bytes]) -> bytes:
        with self._lock:
            if self._data is None:
                self._data = fetch()
            return self._data


class Streamer:
    """One commit of a repository. Its latest blocks stay in memory, since tuning reads a matrix several times."""

    def __init__(self, repo: str, revision: str) -> None:
        self.repo = repo
        self.revision = revision
        blocks = max(4, int(_CACHE_SHARE * available_memory() / BLOCK))
        self.block = lru_cache(blocks)(lambda name, index: _Block())

    def names(self) -> list[str]:
        from huggingface_hub import HfApi

        with blame_hub(self.repo, "the hub did not list it"):
            return retried(lambda: HfApi().list_repo_files(self.repo, revision=self.revision))


class HubStream:
    """One of its files."""

    def __init__(self, streamer: Streamer, name: str) -> None:
        self._streamer = streamer
        self._name = name
        with blame_hub(str(self), "the hub did not give it"):
            self._address, self._headers, self.size = retried(self._resolve)

    def __str__(self) -> str:
        return f"{self._streamer.repo}/{self._name}"

    def read(self, offset: int, count: int) -> Bytes:
        if offset + count > self.size:
            raise InputError(f"{self}: the file is truncated")
        out = np.empty(count, np.uint8)
        for start in range(offset - offset % BLOCK, offset + count, BLOCK):
            skipped = max(offset - start, 0)
            part = self._block(start)[skipped : offset + count - start]
            out[start + skipped - offset :][: len(part)] = part
        return out

    def _block(self, start: int) -> Bytes:
        stop = min(start + BLOCK, self.size)
        with blame_hub(str(self), "the hub did not give it"):
            data = self._streamer.block(self._name, start).get(lambda: retried(lambda: self._fetch(start, stop)))
        return np.frombuffer(data, np.uint8)

    def _resolve(self) -> tuple[str, dict[str, str], int]:
        """Where its bytes are, which spares the hub a request for each block. The token goes to no other host."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        url = hf_hub_url(self._streamer.repo, self._name, revision=self._streamer.revision)
        found = get_hf_file_metadata(url)
        is_on_hub = urlsplit(found.location)[:2] == urlsplit(url)[:2]
        return found.location, build_hf_headers(token=None if is_on_hub else False), found.size or 0

    def _fetch(self, start: int, stop: int, may_renew: bool = True) -> bytes:
        from huggingface_hub import get_session

        headers = self._headers | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with get_session().stream("GET", self._address, headers=headers, timeout=_PATIENCE) as response:
            if not (may_renew and response.status_code in _EXPIRED):
                response.raise_for_status()
                is_whole = response.status_code == 200 and (start, stop) == (0, self.size)
                is_range = response.headers.get("content-range", "").startswith(f"bytes {start}-{stop - 1}/")
                if not ((is_whole or is_range) and len(data := response.read()) == stop - start):
                    raise InputError(f"{self}: the hub does not give it by ranges, so it cannot be streamed")
                return data
        self._address, self._headers, _ = self._resolve()
        return self._fetch(start, stop, may_renew=False)
