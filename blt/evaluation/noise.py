"""The paper's five ways of noising text (section 6.1)."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from blt.batch import to_bytes

Strategy = Literal["antspeak", "drop", "random_case", "repeat", "upper_case"]


def _chosen(text: str, fraction: float, rng: random.Random) -> set[int]:
    # Rounded at random, so that short texts also get their share.
    return set(rng.sample(range(len(text)), int(fraction * len(text) + rng.random())))


def _drop(text: str, rng: random.Random) -> str:
    dropped = _chosen(text, 0.1, rng)
    return "".join(character for index, character in enumerate(text) if index not in dropped) or text


def _random_case(text: str, rng: random.Random) -> str:
    upper = _chosen(text, 0.5, rng)
    return "".join(each.upper() if index in upper else each.lower() for index, each in enumerate(text))


def _repeat(text: str, rng: random.Random) -> str:
    repeated = _chosen(text, 0.2, rng)
    return "".join(each * (rng.randint(2, 4) if index in repeated else 1) for index, each in enumerate(text))


STRATEGIES: dict[Strategy, Callable[[str, random.Random], str]] = {
    "antspeak": lambda text, _: " ".join(text.upper()),
    "drop": _drop,
    "random_case": _random_case,
    "repeat": _repeat,
    "upper_case": lambda text, _: text.upper(),
}


@dataclass(frozen=True)
class Noise:
    strategy: Strategy
    on: Literal["prompt", "completion", "both"] = "both"
    seed: int = 0

    def prompt(self, text: str) -> str:
        return text if self.on == "completion" else self._apply(text)

    def completion(self, text: str) -> str:
        return text if self.on == "prompt" else self._apply(text)

    def document(self, data: bytes) -> bytes:
        return to_bytes(self._apply(data.decode(errors="surrogateescape")))

    def _apply(self, text: str) -> str:
        """Seeded by the text, so that a question reads the same before each of its choices.

        White space at the edges is the task's delimiter, and stays.
        """
        core = text.strip()
        rng = random.Random(f"{self.seed} {core}".encode(errors="surrogatepass"))
        return text.replace(core, STRATEGIES[self.strategy](core, rng), 1)
