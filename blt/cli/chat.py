"""`blt chat`: a conversation in the terminal."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module

from blt.cli.generate import TYPED_OPTIONS, sampling_options
from blt.cli.jobs import single_request
from blt.cli.model_keys import ModelKeys
from blt.config.schema import parse
from blt.errors import BLTError
from blt.inference.chat_prompts import template_of
from blt.io.console import printable


@dataclass(frozen=True, kw_only=True)
class ChatConfig(ModelKeys):
    system: str | None
    prompt: str | None


def main(arguments: Sequence[str]) -> None:
    values = single_request("chat", arguments, verbatim=("system", "prompt", *TYPED_OPTIONS)).values
    options, config = sampling_options(values, arguments), parse(ChatConfig, values)
    lm = config.load(config.model_name())
    template_of(lm.model)
    messages = [{"role": "system", "content": config.system}] if config.system else []
    shown = printable if sys.stdout.isatty() else str
    for text in _typed_lines() if config.prompt is None else [config.prompt]:
        messages.append({"role": "user", "content": text})
        reply = ""
        try:
            # At a terminal, Ctrl-C ends the reply and not the conversation.
            with suppress(*[KeyboardInterrupt] * sys.stdin.isatty()):
                for piece in lm.chat(messages, stream=True, drop_old_turns=True, **options):
                    reply += piece
                    sys.stdout.buffer.write(shown(piece).encode())
                    sys.stdout.buffer.flush()
        except BLTError as error:
            print(end="\n" * bool(reply), flush=True)
            if config.prompt is not None or not sys.stdin.isatty():
                raise
            print(f"Error: {printable(str(error))}", file=sys.stderr)  # It need not cost the conversation.
            messages.pop()
            continue
        print(flush=True)
        messages.append({"role": "assistant", "content": reply})


def _typed_lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        lines = (line.decode("utf-8-sig", "surrogateescape").rstrip("\r\n") for line in sys.stdin.buffer)
        yield from filter(str.strip, lines)
        return
    with suppress(ImportError):
        import_module("readline")  # Gives `input` line editing and a history.
    print("Ctrl-D ends the chat.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            if (line := input("> ")).strip():
                yield line
    print()
