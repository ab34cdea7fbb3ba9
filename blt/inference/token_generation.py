"""Generation for the token baseline, a token at a time, with the sampler and stops of the byte models."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from blt.batch import BOS, BYTE_OFFSET, EOS, Batch
from blt.inference.continuation import Continuation
from blt.inference.sampling import TRANSITIONS, Sampling
from blt.inference.windows import window_start
from blt.models.base import Model
from blt.patching.base import TokenVocabulary


class TokenGenerator:
    def __init__(self, model: Model, tokenization: TokenVocabulary, sampling: Sampling, cached: bool) -> None:
        self.cached = cached
        self.model, self.tokenization, self.sampling = model, tokenization, sampling
        self._penalties: dict[int, np.ndarray] = {}

    @torch.inference_mode()
    def run(self, outputs: Sequence[Continuation]) -> Iterator[None]:
        """Fills `outputs` one after another, and pauses whenever one has grown."""
        context = self.model.config.context
        cache = self.model.new_cache(1, context) if self.cached else None
        for output in outputs:
            start, token, ids = None, BOS, []
            while not output.done:
                same_window = start == (start := window_start(len(output.prompt) + len(output.data), context))
                if same_window:
                    ids.append(token)
                else:
                    text = output.prompt + output.data
                    ids = [
                        text[start - 1] + BYTE_OFFSET if start else BOS,
                        *self.tokenization.encode(text[start:]),
                    ]
                if cache and same_window:
                    logits = cache.extend([0], [[token]], [[False]])
                else:
                    batch = Batch.of_inputs([ids]).to(self.model.device)
                    logits = (cache.fill(0, batch) if cache else self.model.run(batch).logits)[-1:]
                allowed = logits.float().cpu().numpy() + self._penalty(output.state)
                (token,) = self.sampling.choose(allowed, [output.uniform()])
                for new_id in [byte + BYTE_OFFSET for byte in self.tokenization.spellings[token]] or [EOS]:
                    if not output.done:
                        output.add(new_id)
                yield

    def _penalty(self, state: int) -> np.ndarray:
        """-inf for each token that cannot follow in this state of UTF-8."""
        if state not in self._penalties:
            table = TRANSITIONS[:, BYTE_OFFSET:].tolist()

            def fits(spelling: bytes) -> bool:
                at = state
                return bool(spelling) and all((at := table[at][byte]) >= 0 for byte in spelling)

            allowed = [fits(spelling) for spelling in self.tokenization.spellings]
            allowed[EOS] = self.sampling.allow_eos and TRANSITIONS[state, EOS] >= 0
            self._penalties[state] = np.where(allowed, 0.0, -np.inf)
        return self._penalties[state]
