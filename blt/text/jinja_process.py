"""The program that renders chat templates, with the settings of transformers. It imports nothing of ours.

Each request on standard input is a template, its variables, the date and a size. Each answer is a text and an error.
"""

import json
import marshal
import re
import signal
import sys
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)


@lru_cache
def _compiled(source: str) -> Any:
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    # The tag with which transformers finds the replies. It writes nothing.
    source = re.sub(r"(?<={%)([-+]?\s*)(end)?generation\b", r"\1\2with", source)
    return jinja.from_string(source, {"raise_exception": _refuse})


def _answer(source: str, variables: dict[str, Any], date: str, longest: int) -> tuple[str, str]:
    try:
        text = _compiled(source).render(variables, strftime_now=datetime.fromisoformat(date).strftime)
    except MemoryError:
        return "", "it takes too much memory."
    except Exception as error:  # A template can raise anything.
        return "", str(error)[:300] or type(error).__name__
    return (text, "") if len(text) <= longest else ("", f"it writes {len(text):,} characters.")


def main(seconds: float, memory: int) -> None:
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    while True:
        try:
            request = marshal.load(sys.stdin.buffer)
        except EOFError:  # Whoever started it has ended.
            return
        if sys.platform != "win32":
            # With no handler, the signal ends this process even within one long call.
            signal.setitimer(signal.ITIMER_PROF, seconds)
        marshal.dump(_answer(*request), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
