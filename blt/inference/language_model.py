"""A trained model with its patcher, as users meet it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from blt.batch import Batch, to_bytes
from blt.data.store import Document
from blt.errors import BLTError, require
from blt.formats.folder import write_model_folder
from blt.formats.opening import open_model
from blt.inference.continuation import Continuation
from blt.inference.generation import Generator
from blt.inference.sampling import Sampling
from blt.inference.token_generation import TokenGenerator
from blt.inference.windows import window_batches
from blt.models.base import Model
from blt.patching.base import Patcher
from blt.patching.entropy import EntropyPatcher
from blt.patching.tokenization import Tokenization
from blt.schema import parse

Text = TypeVar("Text", str, bytes)

BATCH_BYTES = 8192
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True, repr=False)
class LanguageModel:
    model: Model
    patcher: Patcher | None = None
    patch_size: float | None = None  # In training, where that is known.

    def log_probs(self, text: str | bytes) -> Tensor:
        """[bytes]: the natural log-probability of each byte, given those before it."""
        return self.score([Document(to_bytes(text))])[0][0]

    @torch.no_grad()
    def score(
        self, documents: Sequence[Document], batch_bytes: int = BATCH_BYTES
    ) -> list[tuple[Tensor, bool]]:
        """For the bytes after each prompt: their log-probabilities, and whether all were the likeliest."""
        log_probs, likeliest = [torch.empty(0)], [torch.empty(0, dtype=torch.bool)]
        for batch in map(self.prepare, window_batches(documents, self.model.config.context, batch_bytes)):
            losses, hits = self.model.losses_and_hits(batch)
            log_probs.append(-losses[batch.scored].cpu())
            likeliest.append(hits[batch.scored].cpu())
        sizes = [len(document.data) - document.prompt_bytes for document in documents]
        pairs = zip(torch.cat(log_probs).split(sizes), torch.cat(likeliest).split(sizes), strict=True)
        return [(values, bool(hits.all())) for values, hits in pairs]

    def patches(self, text: str | bytes) -> list[bytes]:
        """The text's patches. Joined, they are its bytes."""
        if self.patcher is None:
            raise BLTError(f"A model of kind {self.model.config.kind} has no patches.")
        return split_into_patches(to_bytes(text), self.patcher, self.model.config.context, self.model.device)

    @overload
    def generate(self, prompt: Text, max_new_bytes: int = ..., **options: Any) -> Text: ...
    @overload
    def generate(self, prompt: list[Text], max_new_bytes: int = ..., **options: Any) -> list[Text]: ...

    def generate(self, prompt: Any, max_new_bytes: int = 256, *, batch_size: int = 32, **options: Any) -> Any:
        """The continuation of a prompt, or of each in a list. Text gives valid text; bytes give any bytes.

        Options: `temperature` (0 is greedy), `top_k`, `top_p`, `seed`, `stop` (one string or several, left
        out of the result), `allow_eos`, and `draft` (bytes a round of self-speculative decoding).
        """
        require(batch_size > 0, "batch_size must be positive")
        sampling = _sampling(max_new_bytes, options)
        single = isinstance(prompt, str | bytes)
        prompts = [prompt] if single else list(prompt)
        outputs = _continuations(prompts, sampling)
        generator = self._generator(sampling)
        for start in range(0, len(outputs), batch_size):
            for _ in generator.run(outputs[start : start + batch_size]):
                pass
        results = [_like(each, output.take()) for each, output in zip(prompts, outputs, strict=True)]
        return results[0] if single else results

    def stream(self, prompt: Text, max_new_bytes: int = 256, **options: Any) -> Iterator[Text]:
        """As `generate`, piece by piece. A piece of text never splits a character."""
        sampling = _sampling(max_new_bytes, options)
        (output,) = _continuations([prompt], sampling)
        steps = self._generator(sampling).run([output])
        return (_like(prompt, piece) for _ in steps if (piece := output.take()))

    def with_threshold(self, threshold: float) -> "LanguageModel":
        """The same weights under another entropy threshold. A lower one spends more compute a byte."""
        if not isinstance(self.patcher, EntropyPatcher):
            raise BLTError("This model does not patch by entropy, so it has no threshold.")
        return replace(self, patcher=self.patcher.with_threshold(threshold))

    def save(self, folder: str | Path) -> None:
        """Write a model folder."""
        model = self.model
        write_model_folder(Path(folder), model.config, model.state_dict(), self.patcher, self.patch_size)

    def prepare(self, batch: Batch) -> Batch:
        """The batch on the model's device, patched if the model needs that."""
        batch = batch.to(self.model.device)
        return self.patcher.patch(batch) if self.patcher else batch

    def _generator(self, sampling: Sampling) -> Generator | TokenGenerator:
        if isinstance(self.patcher, Tokenization):
            return TokenGenerator(self.model, self.patcher, sampling)
        return Generator(self.model, self.patcher, sampling)

    def __repr__(self) -> str:
        size = sum(weight.numel() for weight in self.model.parameters())
        return f"LanguageModel({self.model.config.kind}, {size:,} parameters, on {self.model.device})"


def load(
    path: str | Path,
    *,
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype = torch.float32,
    trust_code: bool = False,
) -> LanguageModel:
    """Load a run folder, a model folder, Meta's or transformers' layout, or a hub id.

    `trust_code` allows importing the custom patcher that a model folder names.
    """
    dtype = _DTYPES.get(dtype, dtype) if isinstance(dtype, str) else dtype
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise BLTError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype}")
    stored, device = open_model(path, trust_code), usable_device(device)
    return LanguageModel(stored.load_model(device, dtype), stored.load_patcher(device), stored.patch_size)


def usable_device(name: str | torch.device) -> torch.device:
    """`auto` is a CUDA device if there is one, and otherwise the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError):
        raise BLTError(f"The device {name} is not available here.") from None


@torch.no_grad()
def split_into_patches(data: bytes, patcher: Patcher, context: int, device: torch.device) -> list[bytes]:
    batches = (batch.to(device) for batch in window_batches([Document(data)], context, BATCH_BYTES))
    ends = [patcher(batch)[batch.scored].cpu() for batch in batches]
    # Position i holds byte i - 1, and position 0 holds BOS, which is a patch of no bytes.
    cuts = torch.cat(ends).nonzero()[:, 0].tolist() if ends else []
    return [data[start:stop] for start, stop in pairwise([*cuts, len(data)])]


def _sampling(max_new_bytes: int, options: dict[str, Any]) -> Sampling:
    stop = options.get("stop") or ()
    stops = [stop] if isinstance(stop, str | bytes) else stop
    return parse(
        Sampling, options | {"max_new_bytes": max_new_bytes, "stop": [to_bytes(each) for each in stops]}
    )


def _continuations(prompts: Iterable[str | bytes], sampling: Sampling) -> list[Continuation]:
    seen: Counter[bytes] = Counter()
    outputs = []
    for prompt in prompts:
        data = to_bytes(prompt)
        outputs.append(Continuation(data, isinstance(prompt, str), sampling, seen[data]))
        seen[data] += 1
    return outputs


def _like(prompt: Text, data: bytes) -> Text:
    if isinstance(prompt, str):
        return data.decode()
    return data
