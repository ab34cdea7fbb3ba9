"""OpenAI's completions, in and out. A token here is a byte."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt

from blt.batch import BOS, BYTE_OFFSET, EOS, VOCAB_SIZE
from blt.errors import require, require_positive
from blt.inference.completion import Completion, Variants
from blt.inference.engine import MOST_ALTERNATIVES
from blt.inference.sampling import Sampling
from blt.serving.worker import Piece

BOS_NAME, EOS_NAME = "<|begin_of_text|>", "<|end_of_text|>"
MOST_CHOICES, MOST_STOPS, LONGEST_STOP = 128, 16, 256
DEFAULT_MAX_TOKENS = 256

Ids = list[StrictInt]


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int
    max_prompt_bytes: int
    max_tokens: int
    max_queue: int

    def __post_init__(self) -> None:
        require_positive(self, "max_body_bytes", "max_prompt_bytes", "max_tokens")
        require(self.max_queue >= 0, "max_queue cannot be negative")


class StreamOptions(BaseModel):
    include_usage: bool = False


class Request(BaseModel):
    """What both routes take. An option that would be ignored is refused. A null is the default."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] | None = None
    stop: str | Annotated[list[str], Field(max_length=MOST_STOPS)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    # Beyond OpenAI's.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    repetition_length: int | None = None
    allow_eos: bool | None = None
    # Clients send these unasked, with the values that have no effect.
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    presence_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] | None = None

    def completions_of(
        self, prompts: Sequence[bytes], size: int, alternatives: int | None, limits: Limits
    ) -> list[Completion[str]]:
        """Prompt by prompt."""
        require(
            size <= limits.max_tokens, f"max_tokens can be at most {limits.max_tokens:,}. It counts bytes."
        )
        require(
            sum(map(len, prompts)) <= limits.max_prompt_bytes,
            f"A request's prompts can hold at most {limits.max_prompt_bytes:,} bytes.",
        )
        options = self.model_dump(include={*Sampling.__dataclass_fields__} - {"stop"}, exclude_none=True)
        stops = [bytes_of(each) for each in ([self.stop] if isinstance(self.stop, str) else self.stop or ())]
        require(
            all(len(each) <= LONGEST_STOP for each in stops), f"A stop can have at most {LONGEST_STOP} bytes."
        )
        sampling, variants = Sampling.of(size, options | {"stop": stops}), Variants()
        return [
            Completion(data.decode(errors="surrogateescape"), sampling, variants(data), alternatives)
            for data in prompts
            for _ in range(self.n or 1)
        ]


class CompletionRequest(Request):
    prompt: str | Ids | list[str] | list[Ids]
    echo: bool | None = None
    logprobs: Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)] | None = None
    best_of: Literal[1] | None = None
    suffix: Literal[""] | None = None

    @property
    def prompts(self) -> Sequence[str | Ids]:
        prompt: Any = self.prompt
        return [prompt] if isinstance(prompt, str) or (prompt and isinstance(prompt[0], int)) else prompt

    def completions(self, limits: Limits) -> list[Completion[str]]:
        require(
            0 < len(self.prompts) * (self.n or 1) <= MOST_CHOICES,
            f"Prompts times n must be 1 to {MOST_CHOICES}.",
        )
        size = min(DEFAULT_MAX_TOKENS, limits.max_tokens) if self.max_tokens is None else self.max_tokens
        return self.completions_of([bytes_of(each) for each in self.prompts], size, self.logprobs, limits)

    def has_marker(self, choice: int) -> bool:
        return _has_marker(self.prompts[choice // (self.n or 1)])


def _has_marker(prompt: str | Ids) -> bool:
    """Clients that count ids put one before a document. Every document here starts with BOS anyway."""
    return prompt[:1] in ([BOS], [EOS])


def bytes_of(prompt: str | Ids) -> bytes:
    if isinstance(prompt, str):
        data = prompt.encode(errors="ignore")
        require(
            data.decode() == prompt,
            "The text holds half of a surrogate pair. Send any bytes as a list of ids.",
        )
        return data
    ids = prompt[_has_marker(prompt) :]
    require(
        all(BYTE_OFFSET <= each < VOCAB_SIZE for each in ids), f"An id is a byte's value plus {BYTE_OFFSET}."
    )
    return bytes(each - BYTE_OFFSET for each in ids)


def ids_of(text: str) -> list[int]:
    return {BOS_NAME: [BOS], EOS_NAME: [EOS]}.get(text) or [byte + BYTE_OFFSET for byte in bytes_of(text)]


def name_of(spelling: bytes) -> str:
    """As OpenAI spells a token that is no text by itself."""
    if (text := spelling.decode(errors="ignore")).encode() == spelling:
        return text or EOS_NAME
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class Reply(ABC):
    """Turns the pieces of one request into chunks, or into one answer."""

    prefix: ClassVar[str]
    kind: ClassVar[str]
    kind_of_chunk: ClassVar[str]

    def __init__(self, request: Request, completions: Sequence[Completion[str]], model: str) -> None:
        self.request, self.completions = request, completions
        self._head = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "object": self.kind_of_chunk if request.stream else self.kind,
            "created": int(time.time()),
            "model": model,
        }

    @abstractmethod
    def content(self, pieces: Sequence[Piece]) -> dict[str, Any]:
        """The text and log-probabilities of one choice."""

    def chunk(self, piece: Piece) -> dict[str, Any]:
        return self._head | {"choices": [self._choice([piece])]}

    def last_chunk(self) -> dict[str, Any]:
        return self._head | {"choices": [], "usage": self._usage()}

    def whole(self, pieces: Sequence[Piece]) -> dict[str, Any]:
        choices = [
            self._choice([each for each in pieces if each.index == index])
            for index in range(len(self.completions))
        ]
        return self._head | {"choices": choices, "usage": self._usage()}

    def _choice(self, pieces: Sequence[Piece]) -> dict[str, Any]:
        reason = pieces[-1].finish_reason
        return {
            "index": pieces[0].index,
            **self.content(pieces),
            "finish_reason": "stop" if reason == "eos" else reason,
        }

    def _usage(self) -> dict[str, int]:
        prompts = sum(each.prompt_bytes for each in self.completions[:: self.request.n or 1])
        new = sum(each.new_bytes for each in self.completions)
        return {"prompt_tokens": prompts, "completion_tokens": new, "total_tokens": prompts + new}


class TextReply(Reply):
    prefix, kind, kind_of_chunk = "cmpl", "text_completion", "text_completion"
    request: CompletionRequest

    def __init__(
        self, request: CompletionRequest, completions: Sequence[Completion[str]], model: str
    ) -> None:
        super().__init__(request, completions, model)
        # The characters that have begun in each choice's prompt and text.
        self._characters = [
            0 if request.echo else len(each.prompt.decode(errors="replace")) for each in completions
        ]

    def content(self, pieces: Sequence[Piece]) -> dict[str, Any]:
        return {
            "text": "".join(each.text for each in pieces),
            "logprobs": None if self.request.logprobs is None else self._log_probs(pieces),
        }

    def _log_probs(self, pieces: Sequence[Piece]) -> dict[str, Any]:
        entries: list[tuple[str, float | None, dict[str, float] | None, int]] = []
        for piece in pieces:
            if piece.is_prompt and self.request.has_marker(piece.index):
                entries.append((BOS_NAME, None, None, 0))
            for place, (value, top) in enumerate(zip(piece.log_probs, piece.top_log_probs, strict=True)):
                byte = piece.data[place : place + 1]
                self._characters[piece.index] += not b"\x80" <= byte < b"\xc0"
                named = {name_of(byte): value} | {name_of(each): top[each] for each in top if each != byte}
                entries.append((name_of(byte), value, named, max(self._characters[piece.index] - 1, 0)))
        keys = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {key: [entry[column] for entry in entries] for column, key in enumerate(keys)}
