"""OpenAI's chat completions, in and out."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from blt.errors import require
from blt.generation.completion import Completion
from blt.generation.engine import MOST_ALTERNATIVES
from blt.inference.chat_prompts import CHAT_BYTES, reply_lead, template_of, why_too_long
from blt.models.base import Model
from blt.patching.base import Patcher
from blt.serving.bodies import Limits, option
from blt.serving.completions import Reply, Request, name_of
from blt.serving.worker import Piece
from blt.text.chat import ChatTemplate, Message, messages_of

_MOST_MESSAGES = 4096


class ChatRequest(Request):
    messages: Annotated[list[dict[str, Any]], Field(fail_fast=True)] = Field(
        description="a list of objects, each with a role and a content"
    )
    max_completion_tokens: int | None = option("a whole number, 0 or more", ge=0)
    logprobs: bool | None = option("true or false")
    top_logprobs: int | None = option(f"0 to {MOST_ALTERNATIVES}", ge=0, le=MOST_ALTERNATIVES)
    # As vLLM has them.
    continue_final_message: bool | None = option("true or false")
    add_generation_prompt: bool | None = option("true, or false with continue_final_message")

    neutral = {  # noqa: RUF012
        **Request.neutral,
        **dict.fromkeys(("tools", "functions"), ([],)),
        **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
        "echo": (False,),
        "parallel_tool_calls": None,
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "verbosity": ("medium",),
    }

    def completions(self, model: Model, patcher: Patcher | None, limits: Limits) -> list[Completion[str]]:
        require(self.logprobs or not self.top_logprobs, "top_logprobs needs logprobs=true.")
        require(
            len(self.messages) <= _MOST_MESSAGES,
            f"A conversation can have at most {_MOST_MESSAGES:,} messages.",
        )
        template, messages = template_of(model), messages_of(self.messages)
        require(
            sum(len(each.content) for each in messages) <= limits.max_prompt_bytes,
            f"A request's prompts can hold at most {limits.max_prompt_bytes:,} bytes.",
        )
        sizes = (self.max_completion_tokens, self.max_tokens, min(CHAT_BYTES, limits.max_tokens))
        completions = self.completions_of(
            [prompt := self._prompt(template, messages)],
            next(size for size in sizes if size is not None),
            self.top_logprobs or 0 if self.logprobs else None,
            limits,
        )
        cause = why_too_long(model, patcher, prompt)
        require(not cause, f"The conversation is too long: {cause}. Leave out its oldest turns.")
        return completions

    def _prompt(self, template: ChatTemplate, messages: Sequence[Message]) -> bytes:
        prompt, goes_on = template.prompt(messages), bool(self.continue_final_message)
        require(self.add_generation_prompt in (None, not goes_on), self._expectation("add_generation_prompt"))
        if not goes_on:
            return prompt
        *earlier, last = messages
        require(
            earlier and last.role == "assistant" and not last.reasoning,
            "continue_final_message needs a last message of the assistant's, after another and with no reasoning field.",
        )
        return template.prompt(earlier) + (template.reply_lead + last.content).encode() * bool(last.content)

    def lead(self, model: Model, completions: Sequence[Completion[str]]) -> str:
        """What to take off the start of each reply."""
        has_begun = self.continue_final_message and messages_of(self.messages[-1:])[0].content
        return "" if has_begun else reply_lead(template_of(model), completions[0].sampling)


class ChatReply(Reply):
    prefix, kind, kind_of_chunk = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self, request: Request, completions: Sequence[Completion[str]], model: str, lead: str
    ) -> None:
        super().__init__(request, completions, model)
        self.lead = lead
        self._begun: set[int] = set()

    def content(self, piece: Piece) -> dict[str, Any]:
        index, text = piece.index, piece.text
        # Clients add up the fields of a choice's chunks, so only the first names the role.
        first = {"role": "assistant", "content": text.removeprefix(self.lead)}
        message = {"content": text} if index in self._begun else first
        self._begun.add(index)
        return {
            "delta" if self.request.stream else "message": message,
            "logprobs": None if self.completions[index].alternatives is None else _log_probs(piece),
        }


def _log_probs(piece: Piece) -> dict[str, Any]:
    def entry(spelling: bytes, value: float) -> dict[str, Any]:
        return {"token": name_of(spelling), "logprob": value, "bytes": list(spelling) or None}

    return {
        "content": [
            entry(bytes([byte]), value) | {"top_logprobs": [entry(*each) for each in top.items()]}
            # EOS has a log-probability and no byte. It is no part of a message.
            for byte, value, top in zip(piece.data, piece.log_probs, piece.top_log_probs, strict=False)
        ]
    }
