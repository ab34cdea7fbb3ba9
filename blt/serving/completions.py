"""OpenAI's completions, in and out. A token here is a byte."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field

from blt.batch import BOS, BYTE_OFFSET, EOS, VOCAB_SIZE
from blt.errors import require
from blt.generation.completion import Completion, Variants
from blt.generation.engine import MOST_ALTERNATIVES
from blt.generation.sampling import Sampling
from blt.serving.bodies import _MOST_ITEMS, Body, Ids, Limits, Prompts, listed, option, prompts_field
from blt.serving.worker import Piece

BOS_NAME, EOS_NAME = "<|begin_of_text|>", "<|end_of_text|>"
MOST_CHOICES, MOST_STOPS, LONGEST_STOP = 128, 16, 256
DEFAULT_MAX_TOKENS = 256


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None
    own_schema: dict[str, Any] | None = Field(None, alias="schema")  # Where llama.cpp's clients put it.

    def wanted(self) -> Any:
        if self.type != "json_schema":
            return None if self.type == "text" else self.own_schema or {"type": "object"}
        schema = (self.json_schema or {}).get("schema", self.own_schema)
        require(isinstance(schema, dict), "response_format must have its schema in json_schema.schema.")
        return schema


class Request(Body):
    """What both routes take. An option that would be ignored is refused."""

    model: str | None = option("the model's name")
    max_tokens: int | None = option("a whole number, 0 or more", ge=0)
    n: int | None = option(f"1 to {MOST_CHOICES}", ge=1, le=MOST_CHOICES)
    stop: str | Annotated[list[str], Field(max_length=MOST_STOPS)] | None = option(
        f"a text, or a list of at most {MOST_STOPS}"
    )
    stream: bool | None = option("true or false")
    stream_options: StreamOptions | None = option('an object such as {"include_usage": true}')
    temperature: float | None = option("a number, 0 or more", ge=0)
    top_p: float | None = option("a number from 0 to 1", ge=0, le=1)
    seed: int | None = option("a whole number")
    logit_bias: dict[int, float] | None = option("an object from ids to numbers")
    response_format: ResponseFormat | None = option(
        "an object whose type is text, json_object or json_schema"
    )
    # Beyond OpenAI's.
    top_k: int | None = option("a whole number, or 0 or -1 for no limit", ge=-1)
    min_p: float | None = option("a number from 0 to 1", ge=0, le=1)
    repetition_penalty: float | None = option("a number")
    repetition_length: int | None = option("a whole number")
    allow_eos: bool | None = option("true or false")
    regex: str | None = option("a regular expression")
    choices: list[str] | None = option(f"a list of at most {_MOST_ITEMS:,} texts")

    neutral: ClassVar[Mapping[str, tuple[Any, ...] | None]] = {
        **dict.fromkeys(("user", "metadata", "store", "service_tier", "safety_identifier")),
        **dict.fromkeys(
            ("prompt_cache_key", "prompt_cache_retention", "cache_prompt", "request_id", "priority")
        ),
        **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_tokens"), (0,)),
        **dict.fromkeys(("best_of", "length_penalty", "typical_p"), (1,)),
        **dict.fromkeys(("ignore_eos", "use_beam_search", "include_stop_str_in_output"), (False,)),
        **dict.fromkeys(("stop_token_ids", "chat_template_kwargs"), ({}, [])),
        "skip_special_tokens": (True,),
    }

    def completions_of(
        self,
        prompts: Sequence[bytes],
        size: int,
        alternatives: int | None,
        limits: Limits,
        echoes: bool = False,
    ) -> list[Completion[str]]:
        """Prompt by prompt."""
        require(
            size <= limits.max_tokens, f"max_tokens can be at most {limits.max_tokens:,}. It counts bytes."
        )
        copies, given = self.n or 1, sum(map(len, prompts))
        require(
            given * (copies if echoes else 1) <= limits.max_prompt_bytes,
            f"A request's prompts can hold at most {limits.max_prompt_bytes:,} bytes."
            + " With echo, each counts n times." * echoes,
        )
        scored = copies * (len(prompts) * size + given * echoes)
        require(
            alternatives is None or scored * (alternatives + 1) <= limits.max_log_probs,
            f"A request can ask for at most {limits.max_log_probs:,} log-probabilities. Lower n, max_tokens or logprobs.",
        )
        variants, sampling, completions = Variants(), self._sampling(size), []
        for data in prompts:
            text = data.decode(errors="surrogateescape")
            for _ in range(copies):
                completions.append(Completion(text, sampling, variants(data), alternatives))
                completions[-1].prompt = data  # Held once for all its choices.
        return completions

    def _sampling(self, size: int) -> Sampling:
        options = self.model_dump(include={*Sampling.__dataclass_fields__} - {"stop"}, exclude_none=True)
        stops = [
            bytes_of(each)
            for each in ([self.stop] if isinstance(self.stop, str) else self.stop or ())
            if each
        ]
        require(
            all(len(each) <= LONGEST_STOP for each in stops), f"A stop can have at most {LONGEST_STOP} bytes."
        )
        options["top_k"] = max(self.top_k or 0, 0) or None
        if self.top_p == 0:  # Only the likeliest is left.
            options |= {"top_p": None, "temperature": 0}
        schema = self.response_format.wanted() if self.response_format else None
        return Sampling.of(size, options | {"stop": stops, "json_schema": schema})


class CompletionRequest(Request):
    prompt: Prompts = prompts_field()
    echo: bool | None = option("true or false")
    logprobs: int | None = option(f"0 to {MOST_ALTERNATIVES}", ge=0, le=MOST_ALTERNATIVES)

    suffix: str | None = option("a text")

    @property
    def prompts(self) -> Sequence[str | Ids]:
        return listed(self.prompt)

    def completions(self, limits: Limits) -> list[Completion[str]]:
        require(
            0 < len(self.prompts) * (self.n or 1) <= MOST_CHOICES,
            f"Prompts times n must be 1 to {MOST_CHOICES}.",
        )
        require(not (self.echo and self.suffix), "Give echo or suffix, not both.")
        size = min(DEFAULT_MAX_TOKENS, limits.max_tokens) if self.max_tokens is None else self.max_tokens
        return self.completions_of(
            [bytes_of(each) for each in self.prompts], size, self.logprobs, limits, bool(self.echo)
        )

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


@lru_cache(maxsize=2**16)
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
        self._choices: dict[int, dict[str, Any]] = {}

    @abstractmethod
    def content(self, piece: Piece) -> dict[str, Any]:
        """Its text and log-probabilities."""

    def chunk(self, piece: Piece) -> dict[str, Any]:
        return self._head | {"choices": [self._choice(piece)]}

    def last_chunk(self) -> dict[str, Any]:
        return self._head | {"choices": [], "usage": self._usage()}

    def add(self, piece: Piece) -> None:
        """To the whole answer."""
        _extend(self._choices.setdefault(piece.index, {}), self._choice(piece))

    def whole(self) -> dict[str, Any]:
        return self._head | {
            "choices": [each for _, each in sorted(self._choices.items())],
            "usage": self._usage(),
        }

    def _choice(self, piece: Piece) -> dict[str, Any]:
        reason = "stop" if piece.finish_reason == "eos" else piece.finish_reason
        return {"index": piece.index, **self.content(piece), "finish_reason": reason}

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
        lengths = {
            prompt: len(prompt.decode(errors="replace")) for prompt in {each.prompt for each in completions}
        }
        # The characters that have begun in each choice's prompt and text.
        self._characters = [0 if request.echo else lengths[each.prompt] for each in completions]

    def content(self, piece: Piece) -> dict[str, Any]:
        return {
            "text": piece.text,
            "logprobs": None if self.request.logprobs is None else self._log_probs(piece),
        }

    def _log_probs(self, piece: Piece) -> dict[str, Any]:
        entries: list[tuple[str, float | None, dict[str, float] | None, int]] = []
        if piece.starts_prompt and self.request.has_marker(piece.index):
            entries.append((BOS_NAME, None, None, 0))
        for place, (value, top) in enumerate(zip(piece.log_probs, piece.top_log_probs, strict=True)):
            byte = piece.data[place : place + 1]
            self._characters[piece.index] += not b"\x80" <= byte < b"\xc0"
            named = {name_of(byte): value} | {name_of(each): top[each] for each in top if each != byte}
            entries.append((name_of(byte), value, named, max(self._characters[piece.index] - 1, 0)))
        keys = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {key: [entry[column] for entry in entries] for column, key in enumerate(keys)}


def _extend(whole: dict[str, Any], part: dict[str, Any]) -> None:
    """As a client adds up a choice's chunks."""
    for key, value in part.items():
        if isinstance(value, dict):
            _extend(whole.setdefault(key, {}), value)
        elif isinstance(whole.get(key), str | list):
            whole[key] += value
        else:
            whole[key] = value
