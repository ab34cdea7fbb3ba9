"""Large models in the training command: speed, utilisation, peak memory, and the operations that take the time."""

import gc
import statistics
import tempfile
from contextlib import suppress
from typing import Any

import harness
import torch
from lightning.pytorch import Callback, Trainer
from torch.profiler import profile

import blt

# The second has the share of its tables that one of eight ranks holds.
KEYS = {
    "blt_base": "trainer.batch_bytes=131072",
    "blt_1b": "trainer.batch_bytes=131072 model.ngrams.rows=62501",
}
LOG_EVERY, ROWS, LISTED = 4, 4, 40


class Measured(BaseException):
    """Ends the run, whose final save would take longer than all of its steps."""


class Measuring(Callback):
    """Keeps the log's rows after the first, and then profiles one step."""

    def __init__(self) -> None:
        self.trace = profile()
        self.rows: list[dict[str, float]] = []

    def on_train_batch_start(self, trainer: Trainer, _module: Any, _batch: Any, index: int) -> None:
        step, turn = divmod(index, trainer.accumulate_grad_batches)
        if turn == 0 and step > LOG_EVERY and step % LOG_EVERY == 0:
            logged = trainer.callback_metrics
            row = {key: float(logged[key]) for key in ("bytes_per_second", "flops_per_second", "utilisation")}
            self.rows.append(row | {"passes_per_step": trainer.accumulate_grad_batches})
            if len(self.rows) == ROWS:
                self.trace.start()
        elif turn == 0 and len(self.rows) == ROWS:
            self.trace.stop()
            raise Measured

    def milliseconds(self, device: torch.device) -> dict[str, float]:
        times: dict[str, float] = {}
        for each in self.trace.key_averages():
            if each.device_type.name == device.type.upper() and not each.is_user_annotation:
                own = each.self_device_time_total if device.type == "cuda" else each.self_cpu_time_total
                times[each.key[:120]] = times.get(each.key[:120], 0) + own / 1e3
        longest = sorted(times, key=times.__getitem__, reverse=True)[:LISTED]
        return {"all": sum(times.values())} | {key: times[key] for key in longest}


def measure(keys: list[str], device: torch.device) -> dict[str, Any]:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    measuring = Measuring()
    with tempfile.TemporaryDirectory() as folder, suppress(Measured):
        blt.train(*keys, f"run_dir={folder}/run", f"cache_dir={folder}/cache", callbacks=[measuring])
    results: dict[str, Any] = {
        key: statistics.median(row[key] for row in measuring.rows) for key in measuring.rows[0]
    }
    if device.type == "cuda":
        results["peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
    return results | {"milliseconds_of_a_step": measuring.milliseconds(device)}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--models", nargs="+", default=list(KEYS))
    parser.add_argument("--ways", nargs="+", default=["plain", "compiled"], choices=["plain", "compiled"])
    parser.add_argument("--keys", nargs="+", default=[], help="further keys of train.py")
    arguments, results = parser.parse_args(), {}
    for model in arguments.models:
        keys = [f"model={model}", "stage=blt", "patcher=space", f"data.path={arguments.data or 'null'}"]
        keys += [f"trainer.accelerator={arguments.device.type}", f"trainer.log_every={LOG_EVERY}"]
        keys += ["trainer.max_steps=100", "trainer.progress_bar=false", *KEYS.get(model, "").split()]
        results[model] = {
            way: measure([*keys, f"trainer.compile={way == 'compiled'}", *arguments.keys], arguments.device)
            for way in arguments.ways
        }
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
