"""From a conversation to the documents that train on its replies."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from blt.documents import Dialogue
from blt.text.chat import ChatTemplate, Message

_REPLIES_AT_ONCE = 8
_OPEN, _CLOSE = b"<think>", b"</think>"


@dataclass
class Rendered:
    """Usually one document. A template that rewrites earlier turns, as Qwen3's does, needs several."""

    documents: list[Dialogue] = field(default_factory=list)
    needed: int = 0  # The positions up to the end of the first reply that does not fit, if there is one.


# What leads up to a reply, the reply, and whether the two carry on the document of the reply before.
_Turn = tuple[bytes, bytes, bool]


def rendered(
    messages: Sequence[Message], template: ChatTemplate, context: int | None, as_before: bool = False
) -> Rendered:
    """Every reply follows exactly the bytes that it would be generated from."""
    writer, needed, size = _Writer(template, as_before), 0, 0
    documents: list[list[tuple[bytes, bytes]]] = []
    for prompt, reply, carries_on in writer.in_parts(messages) or writer.reply_by_reply(messages):
        size = size * carries_on + len(prompt) + len(reply)
        if context and size >= context:
            needed = size + 1
            break
        documents += [] if carries_on else [[]]
        documents[-1].append((prompt, reply))
    return Rendered([*map(_dialogue, documents)], needed)


def _dialogue(turns: Iterable[tuple[bytes, bytes]]) -> Dialogue:
    data, gaps = bytearray(), []
    for prompt, reply in turns:
        gaps.append((len(data), len(data) + len(prompt)))
        data += prompt + reply
    return Dialogue.of(bytes(data), gaps[0][1], gaps[1:])


def _replies(messages: Sequence[Message]) -> list[int]:
    """Where each one to train on ends."""
    return [at + 1 for at, each in enumerate(messages) if at and each.role == "assistant" and each.is_trained]


@dataclass(frozen=True)
class _Writer:
    template: ChatTemplate
    as_before: bool

    def reply_by_reply(self, messages: Sequence[Message]) -> Iterator[_Turn]:
        before = b""
        for end in _replies(messages):
            prompt, reply = self._last_reply(messages[:end])
            carries_on = 0 < len(before) < len(prompt) and prompt.startswith(before)
            yield prompt[len(before) * carries_on :], reply, carries_on
            before = prompt + reply

    def in_parts(self, messages: Sequence[Message]) -> list[_Turn] | None:
        """In linear time: each few replies are written after the first one alone. None if that gives other bytes."""
        ends = _replies(messages)
        if len(ends) <= _REPLIES_AT_ONCE:
            return None
        head, edges = [*messages[: ends[0]]], [*ends[:-1:_REPLIES_AT_ONCE], ends[-1]]
        turns = [*self.reply_by_reply(head)]
        for start, stop in pairwise(edges):
            _, *later = self.reply_by_reply([*head, *messages[start:stop]])
            if not all(carries_on for *_, carries_on in later):
                return None
            turns += later
        joined = b"".join(prompt + reply for prompt, reply, _ in turns)
        return turns if joined == b"".join(self._last_reply(messages[: ends[-1]])) else None

    def _last_reply(self, messages: Sequence[Message]) -> tuple[bytes, bytes]:
        prompt, reply = self.template.prompt_and_reply(messages)
        thinks = _has_think_tags(self.template) and not (self.as_before or prompt.rstrip().endswith(_CLOSE))
        return prompt, _with_its_thinking(prompt, reply, messages[-1]) if thinks else reply


def _has_think_tags(template: ChatTemplate) -> bool:
    return template.jinja is None or "think>" in template.jinja


def writes_reasoning(template: ChatTemplate) -> bool:
    return _has_think_tags(template) or bool(re.search("reasoning|thinking", str(template.jinja)))


def _with_its_thinking(prompt: bytes, reply: bytes, message: Message) -> bytes:
    """A template may open the block in its prompt, and strip it from a reply, which the model must still learn."""
    content, is_open = message.content.encode(), prompt.rstrip().endswith(_OPEN)
    if _CLOSE not in reply:
        if _CLOSE in content:
            reply = content
        elif message.reasoning or is_open:
            reply = b"%b\n%b\n%b\n\n%b" % (_OPEN, message.reasoning.strip().encode(), _CLOSE, reply.lstrip())
    return re.sub(rb"\A\s*%b\n?" % _OPEN, b"", reply) if is_open else reply
