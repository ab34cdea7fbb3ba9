"""A CUDA device for torch's CPU build, so that GPU code runs on every commit. docs/gpu-testing.md says what it cannot see.

    python -m tests.simulated_gpu -m pytest -m gpu
    python -m tests.simulated_gpu train.py experiment=smoke trainer=ddp trainer.devices=2

device.cpp    kernels that check a call as CUDA would, and then run it on the CPU
native.py     builds and loads those, and records what they report
runtime.py    torch.cuda, and NCCL by way of gloo
kernels.py    the kernels that have no counterpart on the CPU
compiler.py   torch.compile, and Triton's kernels for sm_90
"""

import os
import platform
import shutil
from importlib.util import find_spec
from pathlib import Path

# The device uses torch's private C++ interface, so it must be checked again for each new version.
TORCH = "2.13.0"

_HERE = Path(__file__).parent
_SWITCH = "SIMULATED_GPU"


def is_on():
    return _SWITCH in os.environ


def torch_folder():
    """Without importing torch, which must come after the device's library."""
    return Path(find_spec("torch").origin).parent


def obstacle():
    """Why this Python cannot have the device, if it cannot."""
    if platform.system() != "Linux" or not shutil.which("g++"):
        return "the simulated GPU needs Linux and g++"
    if list(torch_folder().glob("lib/libtorch_cuda.*")):
        return "this torch is built for CUDA, and the simulated GPU needs the CPU build"
    return None


def environment(*first_on_the_path):
    """In which every Python process has the device, and so every rank and worker of a command."""
    path = [*first_on_the_path, _HERE / "startup", _HERE.parents[1], os.environ.get("PYTHONPATH")]
    return os.environ | {_SWITCH: "1", "PYTHONPATH": os.pathsep.join(map(str, filter(None, path)))}


def install():
    from tests.simulated_gpu import native  # noqa: I001
    from tests.simulated_gpu import compiler, kernels, runtime

    for part in (native, runtime, kernels, compiler):
        part.install()
