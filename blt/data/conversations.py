"""From a conversation to the documents that train on its replies."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from blt.batch import Dialogue
from blt.chat import ChatTemplate, Message


@dataclass
class Rendered:
    """Usually one document. A template that rewrites earlier turns, as Qwen3's does, needs several."""

    documents: list[Dialogue] = field(default_factory=list)
    needed: int = 0  # The positions up to the end of the first reply that does not fit, if there is one.


def rendered(messages: Sequence[Message], template: ChatTemplate, context: int | None) -> Rendered:
    """Every reply follows exactly the bytes that it would be generated from."""
    result = Rendered()
    documents = result.documents
    for prompt, reply in template.replies(messages):
        if context and len(prompt) + len(reply) >= context:
            result.needed = len(prompt) + len(reply) + 1
            break
        last = documents[-1] if documents else None
        if last and len(prompt) > len(last.data) and prompt.startswith(bytes(last.data)):
            gaps = [*last.gaps, (len(last.data), len(prompt))]
            documents[-1] = Dialogue.of(prompt + reply, last.prompt_bytes, gaps)
        else:
            documents.append(Dialogue.of(prompt + reply, len(prompt), ()))
    return result
