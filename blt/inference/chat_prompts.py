"""From a conversation to a prompt that a model reads whole."""

import logging
from bisect import bisect_left
from collections.abc import Sequence

from blt.batch import BOS
from blt.errors import BLTError, require
from blt.generation.sampling import Sampling
from blt.models.base import Model
from blt.patching.base import Patcher
from blt.text.chat import ChatTemplate, Message

log = logging.getLogger(__name__)

CHAT_BYTES = 2048  # The longest reply, unless the user says.


def template_of(model: Model) -> ChatTemplate:
    if model.config.chat_template is None:
        raise BLTError(
            "This model has no chat template, since it was not trained on conversations.\n"
            "Fine-tune it on some (see docs/chat.md), or give it plain text to continue."
        )
    return model.config.chat_template


def reply_lead(template: ChatTemplate, sampling: Sampling) -> str:
    """What to take off a reply's start. Under a constraint, all of it is the message."""
    require(not sampling.suffix, "A chat takes no suffix.")
    return "" if sampling.grammar else template.reply_lead


def why_too_long(model: Model, patcher: Patcher | None, prompt: bytes) -> str | None:
    """None if the model reads it whole."""
    tokens, most = patcher.token_vocabulary() if patcher else None, model.config.whole_tokens
    if tokens and most:
        size, unit = model.config.tokens_in(tokens.inputs(BOS, prompt)), "tokens"
    else:
        size, most, unit = len(prompt), model.config.context - 1, "bytes"
    return f"it has {size:,} {unit}, and the model's context holds {most:,}" if size > most else None


def fitting_prompt(
    model: Model, patcher: Patcher | None, messages: Sequence[Message], drop_old_turns: bool
) -> bytes:
    """If turns are dropped, the system prompt stays."""
    template = template_of(model)
    if not (cause := why_too_long(model, patcher, prompt := template.prompt(messages))):
        return prompt
    first = next((index for index, each in enumerate(messages) if each.role != "system"), 0)
    starts = [index for index, each in enumerate(messages) if index > first and each.role == "user"]

    def prompt_from(start: int) -> bytes:
        return template.prompt([*messages[:first], *messages[start:]])

    fits = bisect_left(starts, True, key=lambda start: not why_too_long(model, patcher, prompt_from(start)))
    require(
        fits < len(starts),
        f"The conversation is too long: {cause}. Shorten the last message{' or the system prompt' * (first > 0)}.",
    )
    require(
        drop_old_turns, f"The conversation is too long: {cause}. Shorten it, or pass drop_old_turns=True."
    )
    log.warning(f"The conversation's first {starts[fits] - first} messages are left out: {cause}.")
    return prompt_from(starts[fits])
