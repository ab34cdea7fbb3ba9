"""Our models in lm-evaluation-harness. Importing this registers them there as `blt`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast

import lm_eval.models  # noqa: F401  The harness adds its own models only while it knows no other.
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model

from blt.batch import to_bytes
from blt.distributed import ranks
from blt.documents import Document
from blt.errors import BLTError
from blt.evaluation.noise import Noise
from blt.generation.completion import Variants
from blt.generation.engine import Engine
from blt.inference.chat_prompts import template_of
from blt.inference.language_model import LanguageModel, load
from blt.inference.sharded import in_lockstep
from blt.io.files import digest
from blt.text.chat import EXPORTED_BYTE_TEMPLATE, EXPORTED_NAMES, MARK, messages_of

T = TypeVar("T")
_CHUNK = 64
# The harness hashes and stores prompts as UTF-8, so a noncharacter stands in for a template's marks.
_MARK, _STAND_IN = MARK.decode(errors="surrogateescape"), EXPORTED_NAMES[-1]


class HarnessModel(LM):  # type: ignore[misc]
    def __init__(
        self,
        checkpoint: str | LanguageModel,
        device: str | None = None,
        dtype: str = "float32",
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        noise: Noise | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        is_loaded = isinstance(checkpoint, LanguageModel)
        self.lm: Any = (
            checkpoint if is_loaded else load(str(checkpoint), device=device or "auto", dtype=dtype)
        )
        self.batch_size = int(str(batch_size)) if str(batch_size).isdigit() else max_batch_size or 32
        self.noise, self.seed = noise, seed
        self._has_marks = False

    @property
    def tokenizer_name(self) -> str:
        """Names the harness's cache of prompts."""
        return f"blt-{digest(self.lm.model.config.chat_template)}"

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return template_of(self.lm.model).jinja or EXPORTED_BYTE_TEMPLATE if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Without a generation prompt, the last message is the start of the reply."""
        template, messages = template_of(self.lm.model), messages_of(chat_history)
        begun = "" if add_generation_prompt else template.reply_lead + messages.pop().content
        self._has_marks = True
        return template.prompt(messages).decode(errors="surrogateescape").replace(_MARK, _STAND_IN) + begun

    def _prompt(self, text: str) -> str:
        text = self.noise.prompt(text) if self.noise else text
        return text.replace(_STAND_IN, _MARK) if self._has_marks else text

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        noised = self.noise.completion if self.noise else str
        return self._ask("score", [(self._prompt(each.args[0]), noised(each.args[1])) for each in requests])

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        return [value for value, _ in self._ask("score", [("", request.args[0]) for request in requests])]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        return self._ask(
            "generate", [(self._prompt(each.args[0]), _generation_options(each.args[1])) for each in requests]
        )

    def led_by_first(self, work: Callable[[], T]) -> T:
        """Rank 0 does `work`, while the others answer their share of its requests. All get its result."""
        outcome: Any = None
        if ranks.rank() == 0:
            try:
                outcome = work()
            except BLTError as error:
                outcome = error
        while question := ranks.on_first(lambda: None):
            with suppress(BLTError):  # Rank 0 has it too.
                self._answer(*question)
        return ranks.on_first(lambda: cast(T, _raising(outcome)))

    def _ask(self, kind: str, requests: list[Any]) -> list[Any]:
        return self._answer(*ranks.on_first(lambda: (kind, requests)))

    def _answer(self, kind: str, requests: list[Any]) -> list[Any]:
        """The batches do not depend on the number of ranks, so neither do the answers."""
        work: Callable[[list[Any]], list[Any]] = self._score if kind == "score" else self._generate
        mine, share = _batches(requests)[ranks.rank() :: ranks.world_size()], dict[int, Any]()
        failure = None
        with in_lockstep(self.lm):
            try:
                for batch in ranks.progress(mine, "Answering", "batch"):
                    share |= zip(batch, work([requests[index] for index in batch]), strict=True)
            except BLTError as error:
                failure = error
        answers = {
            key: value for each in ranks.gathered(failure or share) for key, value in _raising(each).items()
        }
        return [answers[index] for index in range(len(requests))]

    def _score(self, pairs: list[Any]) -> list[tuple[float, bool]]:
        # A token begins with its space, so the harness gives a token model's continuation the context's last.
        context = str.rstrip if self.lm.patcher and self.lm.patcher.token_vocabulary() else str
        documents = [
            Document(to_bytes(prompt + rest), len(to_bytes(context(prompt)))) for prompt, rest in pairs
        ]
        return [(values.double().sum().item(), greedy) for values, greedy in self.lm.score(documents)]

    def _generate(self, requests: list[Any]) -> list[str]:
        engine, variants = Engine(self.lm, min(self.batch_size, len(requests))), Variants()
        answers = [
            engine.submit(prompt, seed=self.seed, variant=variants(repr((prompt, options))), **options)
            for prompt, options in requests
        ]
        engine.run()
        return [answer.text for answer in answers]


register_model("blt")(HarnessModel)


def _generation_options(settings: dict[str, Any]) -> dict[str, Any]:
    until = settings.get("until") or []
    samples = settings.get("do_sample", settings.get("temperature", 0) > 0)
    return {
        # Tasks state their limits in tokens, which average about four bytes.
        "max_new_bytes": 4 * settings.get("max_gen_toks", settings.get("max_new_tokens", 256)),
        "stop": [stop for stop in ([until] if isinstance(until, str) else until) if stop],
        "temperature": settings.get("temperature", 1.0) if samples else 0,
        "top_k": max(settings.get("top_k") or 0, 0) or None,
        "top_p": settings.get("top_p"),
    }


def _batches(requests: list[Any]) -> list[list[int]]:
    """Equal requests stay together, since only within one call are they sampled differently."""
    equal = defaultdict(list)
    for index, request in enumerate(requests):
        equal[repr(request)].append(index)
    batches: list[list[int]] = []
    for indices in equal.values():
        if not batches or len(batches[-1]) >= _CHUNK:
            batches.append([])
        batches[-1] += indices
    return batches


def _raising(outcome: Any) -> Any:
    if isinstance(outcome, BLTError):
        raise outcome
    return outcome
