"""The output of one sequence: where it stops, and how much of it is safe to show."""

import random

from blt.batch import BYTE_OFFSET, EOS
from blt.errors import require
from blt.inference.sampling import ANY_BYTES, CHARACTER_BOUNDARY, TRANSITIONS, Sampling


class Continuation:
    def __init__(self, prompt: bytes, is_text: bool, sampling: Sampling, repeat: int = 0) -> None:
        """`repeat` tells equal prompts apart. Nothing else about the batch affects the random numbers."""
        whole = all(stop.decode(errors="ignore").encode() == stop for stop in sampling.stop)
        require(whole or not is_text, "With a text prompt, each stop string must be valid UTF-8.")
        self.prompt, self.sampling = prompt, sampling
        self.data = bytearray()
        self.state = CHARACTER_BOUNDARY if is_text else ANY_BYTES
        self.done = sampling.max_new_bytes == 0
        self._whole = 0  # Bytes up to the last finished character.
        self._shown = 0
        seed = None if sampling.seed is None else f"{sampling.seed} {repeat} ".encode() + prompt
        self._random = random.Random(seed)
        self._uniforms: list[float] = []

    def uniform(self, ahead: int = 0) -> float:
        """The random number for the next byte or a later one, the same whenever it is asked for."""
        while len(self._uniforms) <= ahead:
            self._uniforms.append(self._random.random())
        return self._uniforms[ahead]

    def add(self, new_id: int) -> None:
        del self._uniforms[:1]
        if new_id == EOS:
            self.done = True
            return
        self.data.append(new_id - BYTE_OFFSET)
        self.state = int(TRANSITIONS[self.state, new_id])
        if self.state in (ANY_BYTES, CHARACTER_BOUNDARY):
            self._whole = len(self.data)
        matched = max((len(stop) for stop in self.sampling.stop if self.data.endswith(stop)), default=0)
        self._whole = min(self._whole, len(self.data) - matched)
        self.done = matched > 0 or len(self.data) == self.sampling.max_new_bytes

    def take(self) -> bytes:
        """What is new since the last call, short of a split character or what may become a stop string."""
        undecided = [
            size
            for stop in (() if self.done else self.sampling.stop)
            for size in range(1, len(stop))
            if self.data.endswith(stop[:size])
        ]
        start, self._shown = self._shown, min(self._whole, len(self.data) - max(undecided, default=0))
        return bytes(self.data[start : self._shown])
