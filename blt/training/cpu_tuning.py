"""Keeps training fast on a CPU: its widest kernels, freed memory that stays, and threads that yield to a busy neighbour.

Between operations, OpenMP's threads spin. That is fastest on an idle machine, but beside a busy process a spinning
thread takes the time of the one that it waits for. GNU OpenMP spins only briefly while it manages more threads than
there are cores, so some idle teams of threads serve as a switch. No result changes.
"""

import ctypes
import mmap
import os
import platform
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import psutil
import torch

from blt.nn.processor import has_bf16_units, is_amd_cpu

# The numbers of two of mallopt's options, from glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_HUGE_PAGED_BYTES = 2**32
_LOOK_EVERY = 0.5  # Seconds.
_TOLERATED_CORES = 0.3


@cache
def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the system, for the whole process.

    Each step would fault its activations in again, which takes a fifth of its time on a CPU.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    libc.mallopt(_M_MMAP_MAX, 0)
    # The heap's next part gets huge pages, where the system offers them. It takes no memory until it is used.
    libc.valloc.restype, size = ctypes.c_void_p, ctypes.c_size_t(_HUGE_PAGED_BYTES)
    if block := ctypes.c_void_p(libc.valloc(size)):
        libc.madvise(block, size, mmap.MADV_HUGEPAGE)
        libc.free(block)


@contextmanager
def widest_products(device: torch.device) -> Iterator[None]:
    """MKL leaves AVX-512 unused on AMD's processors, where oneDNN's products in fp32 are twice as fast.

    Torch turns to oneDNN if it may round the factors. oneDNN does that with AMX alone, and a trial makes sure.
    """
    gains = device.type == "cpu" and is_amd_cpu() and has_bf16_units(device)
    settings: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    before = [each.fp32_precision for each in settings]
    # The setting is for the whole process, so it would round what a user's callback computes on a GPU.
    if not gains or torch.cuda.is_available() or set(before) - {"none", "ieee"}:
        yield
        return
    # Torch's compiler fails if oneDNN's setting alone is changed.
    torch.set_float32_matmul_precision("medium")
    try:
        if _products_are_rounded():
            torch.set_float32_matmul_precision("highest")
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
        for each, precision in zip(settings, before, strict=True):
            each.fp32_precision = precision


def _products_are_rounded() -> bool:
    nearly_one = torch.full((256, 256), 1 + 2**-20)
    return not torch.equal((nearly_one @ torch.eye(256)).float(), nearly_one)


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
def sharing_busy_cores() -> Iterator[None]:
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
