"""The messages of a conversation, from the forms that the usual tools write."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from blt.errors import BLTError, require

_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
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
