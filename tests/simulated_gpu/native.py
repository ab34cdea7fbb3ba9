"""Builds and loads device.cpp, and records what the device reports."""

import ctypes
import hashlib
import importlib.metadata
import os
import subprocess
import threading
import traceback
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.simulated_gpu import TORCH, torch_folder


def _built():
    source, torch, version = Path(__file__).with_name("device.cpp"), torch_folder(), _torch_version()
    key = hashlib.sha256(source.read_bytes() + f"{torch} {version}".encode()).hexdigest()[:12]
    target = source.parent / "__pycache__" / f"device-{key}.so"
    if not target.exists():
        target.parent.mkdir(exist_ok=True)
        draft = target.with_suffix(f".{os.getpid()}")
        options = ["-std=c++20", "-O1", "-shared", "-fPIC", "-isystem", torch / "include"]
        libraries = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", *options, source, "-o", draft, *libraries], check=True)
        draft.replace(target)
    return target


def _torch_version():
    version = importlib.metadata.version("torch")
    if version.partition("+")[0] != TORCH:
        raise RuntimeError(f"The simulated GPU is written for torch {TORCH}, and this is {version}.")
    return version


# CUDA's hooks must be registered before torch is imported.
library = ctypes.CDLL(_built(), ctypes.RTLD_GLOBAL)
library.begin_capture.restype = ctypes.c_void_p
library.replay.argtypes = library.delete_graph.argtypes = [ctypes.c_void_p]
for question in (library.has_used, library.are_waits_forbidden, library.is_capturing):
    question.restype = ctypes.c_bool


def install():
    import torch  # noqa: F401  Its operators must be there.

    library.install()


class Event(NamedTuple):
    kind: str  # wait, collective or flash
    what: str
    place: str  # The innermost line of Python outside torch.
    thread: str


_recordings = []


def report(kind, what):
    for events in _recordings:
        outside = (each for each in reversed(traceback.extract_stack()) if not _is_internal(each.filename))
        place = next((f"{each.filename}:{each.lineno}" for each in outside), "")
        events.append(Event(kind, what, place, threading.current_thread().name))


def _is_internal(file):
    return Path(file).is_relative_to(torch_folder()) or Path(file).parent == Path(__file__).parent


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
def _listener(kind, what):
    report(kind.decode(), what.decode())


@contextmanager
def recording():
    """Gives a list, which gets the events of all threads."""
    _recordings.append(events := [])
    library.set_listener(_listener)
    try:
        yield events
    finally:
        _recordings.pop()
        library.set_listener(_listener if _recordings else None)


def used_devices():
    """Those on which this process would have a context."""
    return [index for index in range(library.device_count()) if library.has_used(index)]
