"""Our models in lm-evaluation-harness. Importing this registers them there as `blt`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from lm_eval.api.model import LM
from lm_eval.api.registry import register_model

from blt.batch import Document
from blt.distributed import ranks
from blt.evaluation.noise import Noise
from blt.inference.language_model import LanguageModel, load

T = TypeVar("T")
_CHUNK = 64


class HarnessModel(LM):  # type: ignore[misc]
    def __init__(
        self,
        checkpoint: str | LanguageModel,
        device: str | None = None,
        dtype: str = "float32",
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        noise: Noise | None = None,
    ) -> None:
        super().__init__()
        is_loaded = isinstance(checkpoint, LanguageModel)
        self.lm: Any = (
            checkpoint if is_loaded else load(str(checkpoint), device=device or "auto", dtype=dtype)
        )
        self.batch_size = int(str(batch_size)) if str(batch_size).isdigit() else max_batch_size or 32
        self.noise = noise

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        pairs = [request.args for request in requests]
        if self.noise:
            pairs = [(self.noise.prompt(prompt), self.noise.completion(rest)) for prompt, rest in pairs]
        return _shared_out(pairs, self._score)

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        return [
            value for value, _ in _shared_out([("", request.args[0]) for request in requests], self._score)
        ]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        return _shared_out([request.args for request in requests], self._generate)

    def _score(self, pairs: list[Any]) -> list[tuple[float, bool]]:
        documents = [Document((prompt + rest).encode(), len(prompt.encode())) for prompt, rest in pairs]
        return [(values.double().sum().item(), greedy) for values, greedy in self.lm.score(documents)]

    def _generate(self, requests: list[Any]) -> list[str]:
        alike = defaultdict(list)
        for index, (_, settings) in enumerate(requests):
            alike[repr(settings)].append(index)
        answers: dict[int, str] = {}
        for indices in alike.values():
            prompts = [requests[index][0] for index in indices]
            prompts = [self.noise.prompt(prompt) for prompt in prompts] if self.noise else prompts
            options = _generation_options(requests[indices[0]][1])
            answers |= zip(
                indices, self.lm.generate(prompts, batch_size=self.batch_size, **options), strict=True
            )
        return [answers[index] for index in range(len(requests))]


register_model("blt")(HarnessModel)


def _generation_options(settings: dict[str, Any]) -> dict[str, Any]:
    until = settings.get("until") or []
    samples = settings.get("do_sample", settings.get("temperature", 0) > 0)
    return {
        # Tasks state their limits in tokens, which average about four bytes.
        "max_new_bytes": 4 * settings.get("max_gen_toks", settings.get("max_new_tokens", 256)),
        "stop": [stop for stop in ([until] if isinstance(until, str) else until) if stop],
        "temperature": settings.get("temperature", 1.0) if samples else 0,
        "top_k": settings.get("top_k") or None,
        "top_p": settings.get("top_p"),
        "seed": 0,
    }


def _shared_out(items: list[Any], work: Callable[[list[Any]], list[T]]) -> list[T]:
    """Every rank runs the harness, answers a share of its requests, and gets all the answers."""
    mine, world = items[ranks.rank() :: ranks.world_size()], ranks.world_size()
    starts = ranks.progress(range(0, len(mine), _CHUNK), "Answering", "batch")
    shares = ranks.gathered([answer for start in starts for answer in work(mine[start : start + _CHUNK])])
    return [shares[index % world][index // world] for index in range(len(items))]
