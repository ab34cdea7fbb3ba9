"""Noises the texts and tasks of an evaluation, as in the paper's section 6.1."""

import random
from dataclasses import dataclass
from typing import Literal

from blt.batch import to_bytes
from blt.data.labels import with_words_changed
from blt.data.transforms import Strategy, with_noise
from blt.documents import Document


@dataclass(frozen=True)
class Noise:
    strategy: Strategy
    on: Literal["prompt", "completion", "both"] = "both"
    seed: int = 0

    def prompt(self, text: str) -> str:
        return text if self.on == "completion" else self._apply(text)

    def completion(self, text: str) -> str:
        return text if self.on == "prompt" else self._apply(text)

    def document(self, document: Document) -> Document:
        """Each labelled word by itself."""
        data = bytes(document.data)
        if len(document.labels) < 2:
            noised = to_bytes(self._apply(data.decode(errors="surrogateescape")))
            return with_words_changed(document, lambda _: noised) if document.labels else Document(noised)
        rng = random.Random(f"{self.seed} ".encode() + data)
        return with_words_changed(
            document,
            lambda word: to_bytes(with_noise(word.decode(errors="surrogateescape"), self.strategy, rng)),
        )

    def _apply(self, text: str) -> str:
        """Seeded by the text, so that a question reads the same before each of its choices."""
        rng = random.Random(f"{self.seed} {text.strip()}".encode(errors="surrogatepass"))
        return with_noise(text, self.strategy, rng)
