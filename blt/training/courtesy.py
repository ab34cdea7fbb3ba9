"""Shares a busy CPU.

Between operations, OpenMP's threads spin. That is fastest on an idle machine, but beside a busy process a spinning
thread takes the time of the one that it waits for. GNU OpenMP spins only briefly while it manages more threads than
there are cores, so some idle teams of threads serve as a switch. No result changes.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

_LOOK_EVERY = 0.5  # Seconds.
_TOLERATED_CORES = 0.3


def _seconds_of_others(cores: set[int]) -> float:
    """That other processes have had on these cores."""
    ours = (each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in cores)
    return float(sum(each.user + each.system for each in ours)) - time.process_time()


def _idle_team(dismissed: threading.Event) -> None:
    torch.zeros(2**17)  # Large enough to start a team, which lasts as long as this thread.
    dismissed.wait()


def _watch(done: threading.Event, cores: set[int], threads: int) -> None:
    dismissed, teams = threading.Event(), list[threading.Thread]()
    others, clock = _seconds_of_others(cores), time.monotonic()
    while not done.wait(_LOOK_EVERY):
        (before, started), (others, clock) = (others, clock), (_seconds_of_others(cores), time.monotonic())
        is_crowded = (others - before) / (clock - started) > max(len(cores) - threads, 0) + _TOLERATED_CORES
        if is_crowded and not teams:
            dismissed, count = threading.Event(), max(len(cores) - threads, 0) // (threads - 1) + 1
            teams = [
                threading.Thread(target=_idle_team, args=(dismissed,), daemon=True) for _ in range(count)
            ]
            for team in teams:
                team.start()
        elif not is_crowded:
            dismissed.set()
            teams = []
    dismissed.set()


@contextmanager
def yielding_to_others() -> Iterator[None]:
    if (threads := torch.get_num_threads()) == 1 or not hasattr(os, "sched_getaffinity"):
        yield
        return
    done = threading.Event()
    watcher = threading.Thread(target=_watch, args=(done, os.sched_getaffinity(0), threads), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
