"""Conversations, and the templates that turn them into bytes."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, NoReturn

from blt.errors import BLTError, first_line, require

# Valid UTF-8 never holds this byte, so no message can. It stands before a role, or before a special token's name.
MARK = b"\xff"

_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= dict.fromkeys(("assistant", "gpt", "chatgpt", "model"), "assistant")
# Lone surrogates, which no message holds either. The first encodes to MARK.
_MARK_AS_TEXT, _NOT_SPECIAL = "\udcff", "\ud800"
# A store must come out the same on any day.
_DAY_OF_TRAINING = datetime(2025, 1, 1)


class Message(NamedTuple):
    role: str
    content: str
    is_trained: bool = True  # If it is the assistant's.


def messages_of(items: object) -> list[Message]:
    """From OpenAI's form or ShareGPT's."""
    if not isinstance(items, list | tuple):
        raise BLTError(f"A conversation must be a list of messages, not a {type(items).__name__}.")
    messages = []
    for number, item in enumerate(items, 1):
        try:
            messages.append(_message(item))
        except BLTError as error:
            raise BLTError(f"Message {number} {error}") from None
    return messages


def _message(item: object) -> Message:
    if not isinstance(item, Mapping):
        raise BLTError(f"must be an object with a role and a content, not a {type(item).__name__}.")
    role, content = (
        (item["role"], item.get("content")) if item.get("role") else (item.get("from"), item.get("value"))
    )
    require(
        not (item.get("tool_calls") or item.get("function_call")), "calls a tool, which is not supported."
    )
    require(
        isinstance(role, str) and role.lower() in _ROLES,
        f"has the role {role!r:.40}. The roles are system, user (or human) and assistant (or gpt).",
    )
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        texts = [part.get("text") for part in content]
        content = "".join(texts) if all(isinstance(each, str) for each in texts) else None
    if not isinstance(content, str):
        raise BLTError("must have text, and nothing else, as its content.")
    require(
        not re.search("[\ud800-\udfff]", content), "holds half of a surrogate pair, or is not valid UTF-8."
    )
    return Message(_ROLES[str(role).lower()], content, item.get("weight") != 0)


@dataclass(frozen=True)
class ChatTemplate:
    """Without `jinja`, that of byte models: each turn is MARK, the role, a newline and the text."""

    jinja: str | None = None  # As transformers has it.
    special_tokens: tuple[str, ...] = ()
    bos_token: str = ""
    eos_token: str = ""

    def prompt(self, messages: Sequence[Message]) -> bytes:
        """What the assistant's next reply follows."""
        require(messages, "A conversation needs at least one message.")
        return self._render(messages, True, datetime.now())

    def replies(self, messages: Sequence[Message]) -> Iterator[tuple[bytes, bytes]]:
        """Each reply to train on, after the prompt that it would be generated from."""
        for index, message in enumerate(messages):
            if index and message.role == "assistant" and message.is_trained:
                prompt = self._render(messages[:index], True, _DAY_OF_TRAINING)
                whole = self._render(messages[: index + 1], False, _DAY_OF_TRAINING)
                if whole.startswith(prompt):
                    yield prompt, whole[len(prompt) :].partition(MARK)[0]
                else:  # As Mistral's, which writes the system prompt only while the user's turn is the last.
                    yield prompt, (self.reply_lead + message.content).encode()

    @cached_property
    def reply_lead(self) -> str:
        """The space that some templates write between a prompt and its reply. It is no part of the message."""
        turns = [Message("user", "Hello"), Message("assistant", "Good day")]
        prompt, whole = (
            self._render(each, each[-1].role == "user", _DAY_OF_TRAINING) for each in (turns[:1], turns)
        )
        return " " * whole.startswith(prompt + b" ")

    def _render(self, messages: Sequence[Message], asks_for_reply: bool, now: datetime) -> bytes:
        if self.jinja is None:
            turns = [*messages, *[Message("assistant", "")] * asks_for_reply]
            return b"".join(MARK + f"{each.role}\n{each.content}".encode() for each in turns)
        special = _before_any_of(self.special_tokens)
        # The name of a special token within a message is plain text.
        shielded = [
            {"role": each.role, "content": special.sub(_NOT_SPECIAL, each.content)} for each in messages
        ]
        try:
            text = _compiled(self.jinja).render(
                messages=shielded,
                add_generation_prompt=asks_for_reply,
                bos_token=self.bos_token,
                eos_token=self.eos_token,
                strftime_now=now.strftime,
                tools=None,
            )
        except Exception as error:  # A template can raise anything.
            raise BLTError(f"The model's chat template fails: {first_line(error)}") from None
        return special.sub(_MARK_AS_TEXT, text).replace(_NOT_SPECIAL, "").encode(errors="surrogateescape")


BYTE_TEMPLATE = ChatTemplate()
# The same for transformers, where a template gives text. Unicode's noncharacters name the four special ids, and MARK.
EXPORTED_NAMES = "\ufdd0\ufdd1\ufdd2\ufdd3\ufdd4"
EXPORTED_BYTE_TEMPLATE = """\
{{- bos_token -}}
{%- for each in messages -%}
    {%- for name in '\\ufdd0\\ufdd1\\ufdd2\\ufdd3\\ufdd4' if name in each.content -%}
        {{- raise_exception('A message cannot hold the noncharacters U+FDD0 to U+FDD4.') -}}
    {%- endfor -%}
    {{- '\\ufdd4' + each.role + '\\n' + each.content -}}
{%- endfor -%}
{{- '\\ufdd4assistant\\n' if add_generation_prompt -}}
"""


def plain_template(bos_token: str) -> ChatTemplate:
    """For a pretrained vocabulary, which may have no token for MARK."""
    jinja = (
        "{{ bos_token }}{% for each in messages %}{{ '' if loop.first else '\\n\\n' }}{{ each.role | capitalize }}:\n"
        "{{ each.content }}{% endfor %}{{ '\\n\\nAssistant:\\n' if add_generation_prompt }}"
    )
    return ChatTemplate(jinja, (bos_token,) if bos_token else (), bos_token)


@lru_cache
def _before_any_of(names: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(f"(?<!{_NOT_SPECIAL})(?={'|'.join(map(re.escape, names)) or '(?!)'})")


def _refuse(reason: str) -> NoReturn:
    raise BLTError(reason)


@lru_cache
def _compiled(source: str) -> Any:
    """With the settings of transformers. A template comes with a model, so it runs in a sandbox."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    # The tag with which transformers finds the replies. It writes nothing.
    source = re.sub(r"(?<={%)([-+]?\s*)(end)?generation\b", r"\1\2with", source)
    return jinja.from_string(source, {"raise_exception": _refuse})
