"""Large models in the training command: speed, utilisation, peak memory, and the operations that take the time."""

import gc
import tempfile
from pathlib import Path
from typing import Any

import harness
import torch
from lightning.pytorch import Callback, Trainer
from torch.profiler import profile

import blt

# Bytes a step, in one pass that fits 80 GB.
MODELS = {"blt_base": 131_072, "blt_1b": 32_768}
STEPS, LISTED = 16, 25


class LastStep(Callback):
    """Profiles it."""

    def __init__(self) -> None:
        self.trace = profile()

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == STEPS - 1:
            self.trace.start()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == STEPS:
            self.trace.stop()

    def shares(self, device: torch.device) -> dict[str, float]:
        on_gpu = device.type == "cuda"
        times = {
            each.key[:80]: each.self_device_time_total if on_gpu else each.self_cpu_time_total
            for each in self.trace.key_averages()
            if each.device_type.name == device.type.upper()
        }
        return {
            key: times[key] / sum(times.values()) for key in sorted(times, key=times.get)[: -LISTED - 1 : -1]
        }


def measure(keys: list[str], device: torch.device) -> dict[str, Any]:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as folder:
        run, last = Path(folder, "run"), LastStep()
        blt.train(*keys, f"run_dir={run}", f"cache_dir={folder}/cache", callbacks=[last])
        results: dict[str, Any] = {
            key: harness.logged_median(run, key) for key in ("bytes_per_second", "utilisation")
        }
    if device.type == "cuda":
        results["peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
    return results | {"profile": last.shares(device)}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS))
    arguments, results = parser.parse_args(), {}
    for model in arguments.models:
        size = MODELS.get(model, 4096)
        keys = [f"model={model}", "stage=blt", "patcher=space", f"data.path={arguments.data or 'null'}"]
        settings = {"accelerator": arguments.device.type, "batch_bytes": size, "micro_batch_bytes": size}
        settings |= {"max_steps": STEPS, "log_every": 2, "final_valid_bytes": 1024, "progress_bar": False}
        keys += [f"trainer.{key}={value}" for key, value in settings.items()]
        results[model] = {
            name: measure([*keys, f"trainer.compile={name == 'compiled'}"], arguments.device)
            for name in ("plain", "compiled")
        }
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
