"""The training command against its parts: the bare step, the loader, the entropy pass, ranks and the plan."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import harness
import torch
from train_step import our_step

import blt
from blt.compose import compose
from blt.data.entropy_store import EntropyStore
from blt.data.rows import StepShape
from blt.io.files import read_json
from blt.training.corpora import build_corpora, mixture_of
from blt.training.cpu_tuning import keep_freed_memory, widest_products
from blt.training.data_module import Batches
from blt.training.module import Module
from blt.training.resolve import stages_of


def rate(name, *arguments):
    """The median bytes per second in a run's log."""
    harness.command(
        "train", "trainer.progress_bar=false", "trainer.final_valid_bytes=1024", f"run_dir={name}", *arguments
    )
    return harness.logged_median(Path(name), "bytes_per_second")


def planned_and_measured_memory(common, device):
    """Of tensors in the second step, on a model where weights and activations both matter."""
    model = "model=blt_base" if device.type == "cuda" else "model.context=1024"
    arguments = (*common, model, "trainer.batch_bytes=16384", "trainer.max_steps=3")
    harness.command("plan", *arguments, "output=plan.json")
    batches = []
    with mock.patch.object(Module, "on_train_batch_start", lambda _, batch, __: batches.append(batch)):
        rate("memory", *arguments)
    model = blt.load("memory", device=device).model
    step = our_step(model, batches[-1].to(device))
    step()
    held = 3 * 4 * sum(weight.numel() for weight in model.parameters())
    return (
        read_json(Path("plan.json"))["memory_gb_per_device"]["ddp"]["typical"]
        * 1e9
        / (held + harness.peak_bytes(step, device))
    )


def main():
    arguments = harness.parser(__doc__).parse_args()
    device, results = arguments.device, {}
    shared = [
        f"data.path={Path(arguments.data).absolute() if arguments.data else 'null'}",
        f"trainer.accelerator={device.type}",
    ]
    keep_freed_memory()
    home = Path.cwd()
    with tempfile.TemporaryDirectory() as folder, widest_products(device):
        os.chdir(folder)
        rate("one", "stage=entropy_lm", "trainer.max_steps=30", *shared)
        common = [*shared, "stage=blt", "entropy_model=one"]
        rate("warm", *common, "trainer.max_steps=10")
        config, lm = stages_of(compose("train", common))[-1], blt.load("warm", device=device)
        mixture = mixture_of(config, build_corpora(config))
        (grid,), entropy = mixture.grids, lm.patcher.entropy_pass()

        blocks = grid.order.blocks(256)
        plain = [
            mixture.batch(range(row, row + 16)).to(device)
            for row in range(0, len(blocks) * grid.order.block_rows, 16)
        ]
        passes = {
            "forward": lambda: [lm.patcher.source(batch) for batch in plain] and None,
            "stored": lambda: EntropyStore(Path(tempfile.mkdtemp(dir=".")), grid, entropy).fill(
                blocks, entropy, device
            ),
        }
        times = harness.race(passes, device, repeats=3)
        results["entropy_pass_over_forward"] = times["forward"] / times["stored"]

        mixture = mixture.with_entropies([EntropyStore(config.cache_dir, grid, entropy)])
        batches = Batches(
            mixture,
            StepShape.fitting(config.rows_per_step, config.rows_per_pass),
            0,
            blt.load("warm").patcher,
        )
        step = our_step(lm.model, batches[0].to(device))
        parts = {"step": step, "loader": lambda: batches[1]}
        before = harness.race(parts, device, repeats=20)
        # Long enough that the median is past the first steps, in which oneDNN builds its kernels.
        looped = rate("loop", *common, "trainer.max_steps=240")
        after = harness.race(parts, device, repeats=20)
        results["loop_over_bare_step"] = looped * (before["step"] + after["step"]) / 2 / config.bytes_per_step
        results["loader_share"] = after["loader"] / after["step"]
        results["planned_over_measured_memory"] = planned_and_measured_memory(common, device)

        if device.type == "cpu":
            large = [*common, "trainer.batch_bytes=32768", "trainer.max_steps=30", "trainer.log_every=1"]
            two = rate("two_ranks", *large, "trainer.devices=2")
            threads = torch.get_num_threads()
            torch.set_num_threads(1)
            results["two_ranks_over_one"] = two / rate("one_rank", *large)
            torch.set_num_threads(threads)
        os.chdir(home)
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
