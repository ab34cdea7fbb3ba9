"""OpenAI's chat completions, in and out."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from blt.chat import ChatTemplate, messages_of
from blt.errors import require
from blt.inference.chatting import CHAT_BYTES
from blt.inference.completion import Completion
from blt.inference.engine import MOST_ALTERNATIVES
from blt.serving.protocol import Limits, Reply, Request, name_of
from blt.serving.worker import Piece


class ChatRequest(Request):
    messages: list[dict[str, Any]]
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)] | None = None
    # Clients send these unasked, with the values that have no effect.
    tools: Annotated[list[Any], Field(max_length=0)] | None = None
    tool_choice: Literal["none"] | None = None
    response_format: dict[Literal["type"], Literal["text"]] | None = None
    store: Literal[False] | None = None

    def completions(self, template: ChatTemplate, limits: Limits) -> list[Completion[str]]:
        require(self.logprobs or not self.top_logprobs, "top_logprobs needs logprobs=true.")
        sizes = (self.max_completion_tokens, self.max_tokens, min(CHAT_BYTES, limits.max_tokens))
        return self.completions_of(
            [template.prompt(messages_of(self.messages))],
            next(size for size in sizes if size is not None),
            self.top_logprobs or 0 if self.logprobs else None,
            limits,
        )


class ChatReply(Reply):
    prefix, kind, kind_of_chunk = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self, request: Request, completions: Sequence[Completion[str]], model: str, lead: str
    ) -> None:
        super().__init__(request, completions, model)
        self.lead = lead
        self._begun: set[int] = set()

    def content(self, pieces: Sequence[Piece]) -> dict[str, Any]:
        index, text = pieces[0].index, "".join(each.text for each in pieces)
        # Clients add up the fields of a choice's chunks, so only the first names the role.
        first = {"role": "assistant", "content": text.removeprefix(self.lead)}
        message = {"content": text} if index in self._begun else first
        self._begun.add(index)
        return {
            "delta" if self.request.stream else "message": message,
            "logprobs": None if self.completions[index].alternatives is None else _log_probs(pieces),
        }


def _log_probs(pieces: Sequence[Piece]) -> dict[str, Any]:
    def entry(spelling: bytes, value: float) -> dict[str, Any]:
        return {"token": name_of(spelling), "logprob": value, "bytes": list(spelling) or None}

    return {
        "content": [
            entry(bytes([byte]), value) | {"top_logprobs": [entry(*each) for each in top.items()]}
            for piece in pieces
            # EOS has a log-probability and no byte. It is no part of a message.
            for byte, value, top in zip(piece.data, piece.log_probs, piece.top_log_probs, strict=False)
        ]
    }
