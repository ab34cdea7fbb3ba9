"""Notes what a rank of a training command does to its GPU between two rows of the log."""

import json
import threading
from contextlib import ExitStack
from pathlib import Path

import torch

from blt.distributed import ranks
from blt.distributed.hash_tables import Merge, Route, WantedRows
from blt.training.callbacks.model_folders import FinalModel
from blt.training.module import Module
from tests import simulated_gpu

# The first two steps set things up. A background save follows the fifth.
KEYS = ("trainer.max_steps=6", "trainer.log_every=100", "trainer.checkpoint_every=5")
_WATCHED_STEPS = range(2, 4)


def watch(patch=setattr):
    """A wait within the watched steps is then an error. At the end, each rank writes `seen-RANK.json`."""
    scope, events, routing_threads, is_watching = ExitStack(), [], set(), False
    on_start, on_end = Module.on_train_batch_start, FinalModel.on_train_end
    if simulated_gpu.is_on():
        from tests.simulated_gpu import native

        events = scope.enter_context(native.recording())

    def on_train_batch_start(module, *arguments):
        nonlocal is_watching
        is_watching = module.global_step in _WATCHED_STEPS
        torch.cuda.set_sync_debug_mode("error" if is_watching else "default")
        on_start(module, *arguments)

    def on_train_end(*arguments):
        on_end(*arguments)
        scope.close()
        seen = {
            "collectives": [each.what for each in events if each.kind == "collective"],
            "threads_that_waited": sorted({each.thread for each in events if each.kind == "wait"}),
            "routing_threads": sorted(routing_threads),
            "devices": native.used_devices() if simulated_gpu.is_on() else None,
        }
        Path(f"seen-{ranks.rank()}.json").write_text(json.dumps(seen))

    def noting_its_thread(make):
        def call(*arguments):
            if is_watching:
                routing_threads.add(threading.current_thread().name)
            return make(*arguments)

        return call

    patch(Module, "on_train_batch_start", on_train_batch_start)
    patch(FinalModel, "on_train_end", on_train_end)
    for cls in (WantedRows, Route, Merge):
        patch(cls, "of", noting_its_thread(cls.of))
