"""Conversations: their messages, from the forms that the usual tools write, and the templates that turn them into bytes."""

import atexit
import marshal
import os
import re
import subprocess
import sys
import threading
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from blt.errors import BLTError, require

_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
# Valid UTF-8 never holds this byte, so no message can. It stands before a role, or before a special token's name.
MARK = b"\xff"
# Opens a conversation that starts with plain text, so that the tokenizer puts nothing before it.
BARE_START = 2 * MARK
# Lone surrogates, which no message holds either. The first encodes to MARK.
_MARK_AS_TEXT, _NOT_SPECIAL = "\udcff", "\ud800"
# A store must come out the same on any day.
_DAY_OF_TRAINING = datetime(2025, 1, 1)
_SECONDS, _MEMORY = 2, 2**30
_ROLES |= dict.fromkeys(("assistant", "gpt", "chatgpt", "model"), "assistant")
_REASONING = ("reasoning_content", "reasoning", "thinking")
# Fields that say whether a reply is trained on, and the value with which they say that it is.
_SWITCHES = dict.fromkeys(("weight", "train", "training", "loss", "loss_mask", "step_loss_mask"), True)
_SWITCHES |= dict.fromkeys(("masked", "mask"), False)
_TRUTH = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
_ABOUT_TRAINING = re.compile("train|loss|mask|weight")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Message(NamedTuple):
    role: str
    content: str
    is_trained: bool = True  # If it is the assistant's.
    fields: tuple[tuple[str, str], ...] = ()  # Its other texts, such as a name. A template may write them.

    @property
    def reasoning(self) -> str:
        return dict(self.fields).get("reasoning_content", "")


def is_empty(value: object) -> bool:
    """As tools write a field that a row lacks. The last is pandas' NaN."""
    return value in (None, "", [], {}, "[]") or value != value


def messages_of(items: object, as_before: bool = False) -> list[Message]:
    """From OpenAI's form or ShareGPT's. `as_before` is for the data of a run that release 0.2.0 began."""
    if not isinstance(items, list | tuple):
        raise BLTError(f"A conversation must be a list of messages, not a {type(items).__name__}.")
    messages = []
    for number, item in enumerate(items, 1):
        try:
            message = _message(item)
            more = (item.get("weight") != 0, ()) if as_before else (_is_trained(item), _fields(item))
        except BLTError as error:
            raise BLTError(f"Message {number} {error}") from None
        messages.append(Message(*message, *more))
    return messages


def _message(item: object) -> tuple[str, str]:
    if not isinstance(item, Mapping):
        raise BLTError(f"must be an object with a role and a content, not a {type(item).__name__}.")
    role, content = (
        (item["role"], item.get("content")) if item.get("role") else (item.get("from"), item.get("value"))
    )
    require(
        is_empty(item.get("tool_calls")) and is_empty(item.get("function_call")),
        "calls a tool, which is not supported.",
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
    return _ROLES[str(role).lower()], _valid(content)


def _valid(text: str) -> str:
    require(not _SURROGATE.search(text), "holds half of a surrogate pair, or is not valid UTF-8.")
    return text


def _is_trained(item: Mapping[Any, Any]) -> bool:
    is_trained = True
    for key, value in item.items():
        if _ABOUT_TRAINING.search(name := str(key).lower()) and not is_empty(value):
            said = _TRUTH.get(str(value).strip().lower())
            require(
                name in _SWITCHES and said is not None,
                f'has {key!r:.40}: {value!r:.40}, which is not supported. A reply has "weight": 1 or 0.',
            )
            is_trained &= said == _SWITCHES[name]
    return is_trained


def _fields(item: Mapping[Any, Any]) -> tuple[tuple[str, str], ...]:
    texts = {
        str(key): _valid(value)
        for key, value in item.items()
        if isinstance(value, str) and value and key not in ("role", "content", "from", "value")
    }
    if reasoning := next((texts[key] for key in _REASONING if key in texts), None):
        texts["reasoning_content"] = reasoning
    return tuple(texts.items())


@dataclass(frozen=True)
class Rewriting:
    """What a pretrained tokenizer does to a template's text. Ours takes bytes as they are, so this is done to them."""

    # Where SentencePiece adds a space: at the start, or after any added token too, unless there is one or always.
    space: Literal["never", "start", "missing", "always"] = "never"
    normal_form: Literal["NFC", "NFKC"] | None = None
    other_tokens: tuple[str, ...] = ()  # Added tokens that are not special, where they matter to the rest.
    strip_before: tuple[str, ...] = ()  # Tokens that swallow the white space on that side.
    strip_after: tuple[str, ...] = ()

    def between(self, before: str, text: str, after: str) -> str:
        text = text.lstrip() if before in self.strip_after else text
        text = text.rstrip() if after in self.strip_before else text
        text = unicodedata.normalize(self.normal_form, text) if self.normal_form else text
        may_add = self.space == "missing" or (self.space == "start" and not before)
        return f" {text}" if text and (self.space == "always" or (may_add and text[0] != " ")) else text


@dataclass(frozen=True)
class ChatTemplate:
    """Without `jinja`, that of byte models: each turn is MARK, the role, a newline and the text."""

    jinja: str | None = None  # As transformers has it.
    special_tokens: tuple[str, ...] = ()
    bos_token: str = ""
    eos_token: str = ""
    other_names: tuple[tuple[str, str], ...] = ()  # Such as pad_token.
    role_markers: tuple[
        str, ...
    ] = ()  # Tokens that frame a turn and are not special, so that any text can give them.
    rewriting: Rewriting | None = None

    def prompt(self, messages: Sequence[Message]) -> bytes:
        """What the assistant's next reply follows."""
        require(messages, "A conversation needs at least one message.")
        return self._bytes(messages, True, datetime.now())

    def prompt_and_reply(self, messages: Sequence[Message]) -> tuple[bytes, bytes]:
        """The last message as it is trained on, after the prompt that it would be generated from."""
        prompt, whole = self._bytes(messages[:-1], True), self._bytes(messages, False)
        if not whole.startswith(
            prompt
        ):  # As Mistral's, which writes the system prompt in the last turn only.
            return prompt, (self.reply_lead + messages[-1].content).encode()
        ends = (MARK, *map(str.encode, self.role_markers))
        return prompt, re.split(b"|".join(map(re.escape, ends)), whole[len(prompt) :], maxsplit=1)[0]

    @cached_property
    def reply_lead(self) -> str:
        """The space that some templates write between a prompt and its reply. It is no part of the message."""
        turns = [Message("user", "Hello"), Message("assistant", "Good day")]
        return " " * self._bytes(turns, False).startswith(self._bytes(turns[:1], True) + b" ")

    def text(
        self,
        messages: Sequence[Message],
        asks_for_reply: bool,
        date: datetime | None = None,
        change: Callable[[str], str] = str,
    ) -> str:
        """What `jinja` writes, after `change` to each text of the messages."""
        turns = [
            {key: change(text) for key, text in (*each.fields, ("content", each.content))}
            | {"role": each.role}
            for each in messages
        ]
        names = {**dict(self.other_names), "bos_token": self.bos_token, "eos_token": self.eos_token}
        asked = {"messages": turns, "add_generation_prompt": asks_for_reply, "tools": None, "documents": None}
        return render(str(self.jinja), names | asked, date or _DAY_OF_TRAINING)

    def _bytes(
        self, messages: Sequence[Message], asks_for_reply: bool, date: datetime | None = None
    ) -> bytes:
        if self.jinja is None:
            turns = [*messages, *[Message("assistant", "")] * asks_for_reply]
            return b"".join(MARK + f"{each.role}\n{each.content}".encode() for each in turns)
        # The name of a special token within a message is plain text.
        special = any_of(self.special_tokens)
        text = self.text(messages, asks_for_reply, date, lambda own: special.sub(_NOT_SPECIAL + r"\1", own))
        self._refuse_forged_turns(text, messages, asks_for_reply)
        rewriting = self.rewriting or Rewriting()
        parts = ["", *any_of((*self.special_tokens, *rewriting.other_tokens)).split(text), ""]
        written = "".join(
            _MARK_AS_TEXT * (before in self._specials)
            + before
            + rewriting.between(before, plain.replace(_NOT_SPECIAL, ""), after)
            for before, plain, after in zip(parts[::2], parts[1::2], parts[2::2], strict=False)
        ).encode(errors="surrogateescape")
        return BARE_START + written if self.rewriting and not written.startswith(MARK) else written

    @cached_property
    def _specials(self) -> frozenset[str]:
        return frozenset(self.special_tokens)

    def _refuse_forged_turns(self, text: str, messages: Sequence[Message], asks_for_reply: bool) -> None:
        """A template may edit a message into a marker. So the markers are counted again, with none able to start in one."""
        names = (*self.special_tokens, *self.role_markers)
        first = any_of(tuple(sorted({name[0] for name in names})))
        if any(first.search(own) for each in messages for own in (each.content, *dict(each.fields).values())):
            harmless = self.text(
                messages, asks_for_reply, change=lambda own: first.sub(_NOT_SPECIAL + " ", own)
            )
            found, written = any_of(names).findall(text), any_of(names).findall(harmless)
            forged = next(
                (name for name in dict.fromkeys(found) if found.count(name) > written.count(name)), None
            )
            require(
                not forged,
                f"A message gives {forged}, with which the model's chat template marks a turn. Leave it out.",
            )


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
def any_of(names: tuple[str, ...]) -> re.Pattern[str]:
    """The longest first, as a tokenizer matches them."""
    choices = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
    return re.compile(f"(?<!{_NOT_SPECIAL})({choices})")


class _Renderer:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.process: Any = None
        atexit.register(self.stop)

    def ask(self, request: tuple[Any, ...]) -> tuple[str, str]:
        with self.lock:
            if self.process is None or self.process.poll() is not None:
                program = Path(__file__).with_name("jinja_process.py")
                self.process = subprocess.Popen(
                    [sys.executable, "-P", program, str(_SECONDS), str(_MEMORY)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    start_new_session=True,  # Ctrl-C is not meant for it.
                )
            try:
                marshal.dump(request, self.process.stdin)
                self.process.stdin.flush()
                answer: tuple[str, str] = marshal.load(self.process.stdout)
            except BaseException as error:
                self.stop()  # Or its answer would be taken for the next one.
                if isinstance(error, EOFError | BrokenPipeError):
                    return "", f"it does not finish within {_SECONDS} seconds."
                raise
            return answer

    def stop(self) -> None:
        if self.process:
            with suppress(BrokenPipeError), self.process:
                self.process.kill()
        self.process = None


@cache
def _renderer_of(process_id: int) -> _Renderer:
    """A forked process must not share its parent's."""
    return _Renderer()


def render(jinja: str, variables: dict[str, Any], date: datetime) -> str:
    size = sum(len(text) + 256 for message in variables["messages"] for text in message.values())
    text, error = _renderer_of(os.getpid()).ask((jinja, variables, date.isoformat(), 2**20 + 8 * size))
    require(not error, f"The model's chat template fails: {error}")
    return text
