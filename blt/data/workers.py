"""Work on several processes, which end with their parent."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
_work: Callable[[Any], Any]


def in_parallel(work: Callable[[T], R], items: Sequence[T], workers: int) -> Iterator[R]:
    """As `map`. A worker gets `work` once, as it starts, so that may be large or hold shared memory."""
    if min(workers, len(items)) < 2:
        yield from map(work, items)
        return
    with ProcessPoolExecutor(min(workers, len(items)), initializer=_start, initargs=(work,)) as pool:
        yield from pool.map(_call, items)


def _start(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _call(item: Any) -> Any:
    return _work(item)


def _end_with_parent() -> None:
    """Or a worker whose parent was killed would wait for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
