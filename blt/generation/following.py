"""The engine's cache for a caller that chooses each id itself, as transformers' `generate` does."""

import sys
from collections.abc import Sequence
from copy import copy

import numpy as np
import torch
from torch import Tensor

from blt.generation.completion import Completion
from blt.generation.decoding import UncachedDecoding
from blt.generation.engine import Engine, Generating
from blt.generation.running import chosen_reading
from blt.generation.sampling import Alphabet, Sampling
from blt.models.base import evaluating

_ENDLESS = Sampling(max_new_bytes=sys.maxsize, temperature=0)


class _GivenIds(Completion[bytes]):
    def __init__(self, ids: Sequence[int], alphabet: Alphabet) -> None:
        super().__init__(b"".join(alphabet.spellings[each] for each in ids[1:]), _ENDLESS)
        self.ids = list(ids)

    def readings(self, alphabet: Alphabet, start: int) -> list[list[int]]:
        return super().readings(alphabet, start) if start else [list(self.ids)]

    def heal(self, engine: Engine) -> None:
        """Takes the likeliest reading of its end. A tokenizer may have put a space before the text."""
        for text in (self.prompt, self.prompt.removeprefix(b" ")):
            if self.ids in (readings := engine.alphabet.windows(text, 0)):
                self.ids = chosen_reading(readings, engine.model, self)
                return


class Follower(Engine):
    def __init__(self, lm: Generating, rows: int) -> None:
        super().__init__(lm, rows)
        # The caller may choose any id, padding included.
        self.alphabet = copy(self.alphabet)
        self.alphabet.penalties = np.zeros_like(self.alphabet.penalties)
        self._decoding = self._uncached = UncachedDecoding(self.model, self.patcher, self.alphabet)
        self._texts: list[_GivenIds] = []
        self._prompts: list[list[int]] = []

    def next_logits(self, texts: Sequence[Sequence[int]]) -> Tensor:
        """[rows, ids]. The first call has the prompts. It is one step if each text has since gained one id."""
        with evaluating(self.model), self._stepping():
            if not self._prompts:
                prompts = [_GivenIds(ids, self.alphabet) for ids in texts]
                for each in prompts:
                    each.heal(self)
                self._prompts = [each.ids for each in prompts]
            wanted = [
                [*prompt, *ids[len(prompt) :]] for prompt, ids in zip(self._prompts, texts, strict=True)
            ]
            if [each.ids for each in self._texts] == [ids[:-1] for ids in wanted]:
                self._read([ids[-1] for ids in wanted])
            else:
                for each in self._texts:
                    self.cancel(each)
                self._texts = [_GivenIds(ids, self.alphabet) for ids in wanted]
                self._queue.extend(self._texts)
            self._admit()
            if behind := [row for row in self._running if self._is_behind(row)]:
                self._decoding.close(behind, self._rows)
            logits = self._decoding.predict(self._running, self._rows)
        return torch.tensor(logits)

    def _read(self, ids: list[int]) -> None:
        logits = (np.arange(len(self.alphabet.spellings)) == np.array(ids)[:, None]).astype(np.float32)
        self._decoding.advance(self._running, self._features, self._rows, logits)
        for text, each in zip(self._texts, ids, strict=True):
            text.ids.append(each)
            text.sampled += self.alphabet.spellings[each]
