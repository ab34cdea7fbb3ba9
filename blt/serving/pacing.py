"""Keeps the event loop from starving the engine, whose thread needs the interpreter many times for each step."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_SLICE_SECONDS = 0.005


class Pacer:
    """One for all clients, so that their number does not matter."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._rested_at = 0.0  # In the loop's own processor time.

    async def between_parts(self) -> None:
        """For long work that comes in short parts."""
        async with self._turn:
            if time.thread_time() > self._rested_at + _SLICE_SECONDS:
                await self._rest(_SLICE_SECONDS)

    async def run(self, work: Callable[[], T]) -> T:
        """For work that cannot be split. The loop then rests for twice as long."""
        async with self._turn:
            start = time.thread_time()
            try:
                return work()
            finally:
                await self._rest(2 * (time.thread_time() - start))

    async def _rest(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        self._rested_at = time.thread_time()
