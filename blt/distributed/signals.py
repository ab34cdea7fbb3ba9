"""The signals that ask a job to save and stop, and the end of a rank that nobody is left to ask."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# SIGUSR2 is how submitit, and the documented batch script, hear that the time limit is near.
STOP_SIGNALS = tuple(each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGUSR2"))


@contextmanager
def handlers_restored(*numbers: signal.Signals) -> Iterator[None]:
    """One that is ignored by then stays so."""
    previous = {each: signal.getsignal(each) for each in numbers}
    try:
        yield
    finally:
        for each, handler in previous.items():
            if _can_handle_signals() and signal.getsignal(each) != signal.SIG_IGN:
                signal.signal(each, handler)


def on_stop_signals(handler: Callable[[int, Any], None] | signal.Handlers) -> None:
    for each in STOP_SIGNALS if _can_handle_signals() else ():
        signal.signal(each, handler)


def keep_exit_status() -> None:
    """Once one rank has exited, the launcher sends the others SIGTERM, and would report that as the job's end."""
    if _can_handle_signals():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)


def end_with_parent(parent: int, is_abandoned: Callable[[], bool] = lambda: False) -> None:
    """For a rank of torchrun, which has a session of its own and would outlive a killed launcher."""

    def watch() -> None:
        while os.getppid() == parent and not is_abandoned():
            time.sleep(0.2)
        os.killpg(0, signal.SIGKILL)  # The group holds the rank's loader workers too.

    threading.Thread(target=watch, daemon=True).start()


def _can_handle_signals() -> bool:
    return threading.current_thread() is threading.main_thread()
