"""The memory that `blt plan` gives a LoRA run, over the peak of tensors in a real step of it."""

import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any
from unittest import mock

import harness
import torch
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop

import blt
from blt.io.files import read_json


def measured_peak(keys: list[str], device: torch.device) -> int:
    """Of the last step: the weights and the optimizer's state, and the most that the step adds to them."""
    peaks, advance = [], _TrainingEpochLoop.advance

    def measuring(loop: Any, fetcher: Any) -> None:
        module = loop.trainer.lightning_module
        module.optimizer.zero_grad()
        held = [*module.model.parameters(), *(value for _, value in module.optimizer.named_state())]
        peaks.append(
            sum(each.nbytes for each in held) + harness.peak_bytes(lambda: advance(loop, fetcher), device)
        )

    with mock.patch.object(_TrainingEpochLoop, "advance", measuring):
        harness.command(
            "train",
            *keys,
            "trainer.progress_bar=false",
            "trainer.final_valid_bytes=1024",
            "trainer.valid_bytes=1024",
            "trainer.keep_best=false",
        )
    return peaks[-1]


def main() -> None:
    arguments, results = harness.parser(__doc__).parse_args(), {}
    shared = ["stage=blt", "init_from=base", "optimizer=lora", "trainer.max_steps=2"]
    shared += [
        "trainer.batch_bytes=4096",
        f"trainer.accelerator={arguments.device.type}",
        "trainer.devices=1",
    ]
    cases = {"fp32": ["trainer.precision=fp32"]}
    # Without kernels for it, a CPU takes many minutes for a step in bf16.
    if arguments.device.type == "cuda" or torch.ops.mkldnn._is_mkldnn_bf16_supported():
        cases["bf16"] = ["trainer.precision=bf16"]
        cases["bf16_checkpointed"] = [*cases["bf16"], "trainer.activation_checkpointing=true"]
    for name, own in cases.items():
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            blt.build("model=blt_base", "patcher=strided").save("base")
            harness.command("plan", *shared, *own, "output=plan.json")
            planned = read_json(Path("plan.json"))["memory_gb_per_device"]["ddp"]["typical"]
            measured = measured_peak([*shared, *own], arguments.device) / 1e9
        results[name] = {
            "planned_gb": planned,
            "measured_gb": measured,
            "planned_over_measured": planned / measured,
        }
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
