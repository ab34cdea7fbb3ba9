"""The signals that ask a job to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@contextmanager
def handlers_restored(*numbers: signal.Signals) -> Iterator[None]:
    previous = {each: signal.getsignal(each) for each in numbers}
    try:
        yield
    finally:
        for each, handler in previous.items():
            if _can_handle_signals():
                signal.signal(each, handler)


def on_stop_signals(handler: Callable[[int, Any], None] | signal.Handlers) -> None:
    for each in STOP_SIGNALS if _can_handle_signals() else ():
        signal.signal(each, handler)


def _can_handle_signals() -> bool:
    return threading.current_thread() is threading.main_thread()
