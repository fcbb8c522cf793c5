"""Carries a request's events from the engine's thread to the event loop."""

import asyncio
from collections import deque
from contextlib import suppress

from ggufsmith.serving.engine import Done, Json

Event = Json | Done | Exception

_REST = 0.04  # seconds


class Events:
    def __init__(self) -> None:
        self._waiting = deque[Event]()
        self._resting = False
        self._loop = asyncio.get_running_loop()
        self._ready = asyncio.Event()

    def send(self, event: Event) -> None:
        """From any thread."""
        self._waiting.append(event)
        if not (self._resting and isinstance(event, dict)):
            self._loop.call_soon_threadsafe(self._ready.set)

    async def take(self) -> Event:
        while not self._waiting:
            await self._ready.wait()
            self._ready.clear()
        return self._waiting.popleft()

    async def rest(self) -> None:
        """Lets a fast stream's parts gather, since every wake takes a core from generation. Its end cuts this short."""
        if not self._waiting:
            self._ready.clear()
            self._resting = True
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ready.wait(), _REST)
            self._resting = False
