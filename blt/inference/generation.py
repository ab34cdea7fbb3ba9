"""The generation loops: byte by byte for a batch, and self-speculative for one sequence."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from blt.batch import EOS
from blt.inference.continuation import Continuation
from blt.inference.decoding import Decoding, Recomputing
from blt.inference.sampling import TRANSITIONS, Sampling, penalties
from blt.models.base import Model
from blt.patching.base import Patcher


class Generator:
    def __init__(self, model: Model, patcher: Patcher | None, sampling: Sampling, cached: bool) -> None:
        self.model, self.patcher, self.sampling, self.cached = model, patcher, sampling, cached
        self.penalties = penalties(sampling.allow_eos)

    @torch.inference_mode()
    def run(self, outputs: Sequence[Continuation]) -> Iterator[None]:
        """Fills `outputs`, and pauses whenever they have grown."""
        if not self.sampling.max_new_bytes:
            return
        if self.sampling.draft and self.cached:
            for output in outputs:
                yield from self._speculate(output)
        else:
            yield from self._step_together(outputs)

    def _decoding(self, outputs: Sequence[Continuation]) -> Decoding:
        prompts = [output.prompt for output in outputs]
        return Decoding(self.model, self.patcher, prompts, self.sampling.max_new_bytes, self.sampling.draft)

    def _choose(self, logits: Tensor, states: list[int], uniforms: list[float]) -> list[int]:
        return self.sampling.choose(logits.float().cpu().numpy() + self.penalties[states], uniforms)

    def _advance(self, logits: Tensor, outputs: Sequence[Continuation]) -> list[int]:
        ids = self._choose(logits, [each.state for each in outputs], [each.uniform() for each in outputs])
        for output, new_id in zip(outputs, ids, strict=True):
            output.add(new_id)
        return ids

    def _step_together(self, outputs: Sequence[Continuation]) -> Iterator[None]:
        prompts, rows = [output.prompt for output in outputs], list(range(len(outputs)))
        decoding = self._decoding(outputs) if self.cached else Recomputing(self.model, self.patcher, prompts)
        logits = decoding.start()
        while True:
            ids = self._advance(logits, [outputs[row] for row in rows])
            yield
            going = {row: new_id for row, new_id in zip(rows, ids, strict=True) if not outputs[row].done}
            if not going:
                return
            rows = list(going)
            logits = decoding.step(rows, list(going.values()))

    def _speculate(self, output: Continuation) -> Iterator[None]:
        """BLT-S (arXiv:2605.08044): draft on the last latent state, then patch and verify in one pass."""
        decoding = self._decoding([output])
        (last,) = self._advance(decoding.start(), [output])
        yield
        while not output.done:
            left = self.sampling.max_new_bytes - len(output.data)
            drafts = self._draft(
                decoding, output, last, min(self.sampling.draft, decoding.room(0) - 1, left - 1)
            )
            logits = decoding.extend([0], [[last, *drafts]]) if drafts else decoding.step([0], [last])
            for kept, drafted in enumerate([*drafts, None]):
                (last,) = self._advance(logits[kept : kept + 1], [output])
                if output.done or last != drafted:
                    decoding.rewind(0, len(drafts) - kept)
                    break
            yield

    def _draft(self, decoding: Decoding, output: Continuation, last: int, count: int) -> list[int]:
        """Guess the next bytes as if no patch ended, with the random numbers that will verify them."""
        drafts: list[int] = []
        state, fed = output.state, 0
        while fed < count:
            logits = decoding.cache.extend([0], [[last]], [[False]])
            (last,) = self._choose(logits, [state], [output.uniform(fed)])
            fed += 1
            if last == EOS:
                break
            drafts.append(last)
            state = int(TRANSITIONS[state, last])
        decoding.cache.rewind(0, fed)
        return drafts
