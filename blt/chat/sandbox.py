"""Runs a chat template, which is a stranger's code. Jinja's sandbox bounds neither time nor memory, so a process does."""

import atexit
import marshal
import os
import subprocess
import sys
import threading
from contextlib import suppress
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any

from blt.errors import require

_SECONDS, _MEMORY = 2, 2**30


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
