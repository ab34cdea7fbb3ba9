"""Callbacks with which a very short run is interrupted at a known step."""

import atexit
import os
import signal
import time
from pathlib import Path

from lightning.pytorch import Callback

from blt.training.callbacks.checkpointing import StopOnSignal


class Hold(Callback):
    """During `step`, or after a requeue the next one, each rank writes a file and waits for a stop signal."""

    def __init__(self, step, times=1):
        attempt = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        self.step = step + attempt if attempt < times else None

    def on_before_backward(self, trainer, *_):
        if trainer.global_step + 1 == self.step:
            (stop,) = (each for each in trainer.callbacks if isinstance(each, StopOnSignal))
            Path(f"held-{self.step}-{os.getpid()}").touch()
            deadline = time.monotonic() + 150
            while not stop.received:
                assert time.monotonic() < deadline, "No signal came."
                time.sleep(0.05)
            if trainer.global_rank == 0:
                atexit.register(time.sleep, 3)  # So that the launcher signals it, once the other has exited.


class TimeIsUp(Callback):
    def on_before_backward(self, *_):
        signal.raise_signal(signal.SIGUSR2)


def holding(step, times=1):
    values = {"_target_": f"{__name__}.Hold", "step": step, "times": times}
    return [f"+callbacks.hold.{key}={value}" for key, value in values.items()]


def held(step):
    """The ids of the processes that have waited in that step."""
    return [int(file.name.rpartition("-")[2]) for file in Path().glob(f"held-{step}-*")]
