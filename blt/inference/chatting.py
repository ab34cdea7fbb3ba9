"""From a conversation to the prompt that the engine continues."""

from blt.chat import ChatTemplate, messages_of
from blt.errors import BLTError
from blt.models.base import Model

CHAT_BYTES = 2048  # The longest reply, unless the user says.


def template_of(model: Model) -> ChatTemplate:
    if model.config.chat_template is None:
        raise BLTError(
            "This model has no chat template, since it was not trained on conversations.\n"
            "Fine-tune it on some (see docs/chat.md), or give it plain text to continue."
        )
    return model.config.chat_template


def chat_prompt(template: ChatTemplate, messages: object) -> str:
    """As text, so that the reply is valid text too. The template's marks stand in it as surrogates."""
    return template.prompt(messages_of(messages)).decode(errors="surrogateescape")
