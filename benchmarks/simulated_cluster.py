"""One rank of the paper's runs, with torch's fake process group for all the others. It counts the collectives.

On the CPU the tensors are fake too: they have no values, so any read from the device fails. On a GPU they are real,
a wait for the device is an error, and the step's memory and time are measured. Neither includes a real network.
"""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import harness
import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from blt.batch import Batch, Segment, on_host
from blt.compose import compose
from blt.data.rows import StepShape
from blt.distributed import hash_tables
from blt.distributed.hash_tables import Route, RowExchange, WantedRows
from blt.distributed.launch import Mesh, Topology
from blt.distributed.sharding import local
from blt.inference.language_model import LanguageModel
from blt.io.files import read_json
from blt.models.build import new_model
from blt.objective import Objective
from blt.training.config import RunConfig
from blt.training.model import place_model
from blt.training.module import Module
from blt.training.optimizer import Optimizer
from blt.training.resolve import stages_of

PER_NODE = 8
RANKS = {"paper_1b": 8, "paper_8b": 128}
WHOLE_TABLES = ("trainer.shard_tables=false", "trainer.reduce_gradients=pass")
TEXT_BYTES = 2**20


class Collectives(TorchDispatchMode):
    """Their number by kind, and the bytes that this rank would send in them, on rings."""

    def __init__(self, table_shard: int) -> None:
        super().__init__()
        self.table_shard = table_shard  # The values in one rank's part of one table.
        self.calls, self.sent = Counter[str](), Counter[str]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It comes back here as plain tensors.
        if func.namespace in ("c10d", "_c10d_functional"):
            self._count(func.__name__.split(".")[0].replace("_", "").removesuffix("base"), tree_leaves(args))
        return func(*args, **(kwargs or {}))

    def _count(self, kind: str, arguments: list[Any]) -> None:
        group = next(each for each in arguments if isinstance(each, torch.ScriptObject))
        members, tensors = (
            dist.ProcessGroup.unbox(group).size(),
            [each for each in arguments if isinstance(each, Tensor)],
        )
        part = min(tensors, key=Tensor.numel)
        shares = {"allgather": members, "reducescatter": members, "allreduce": 2, "alltoall": 1}[kind]
        is_table = kind == "alltoall" or part.numel() == self.table_shard
        self.calls[kind] += 1
        self.sent["tables" if is_table else "all_else"] += part.nbytes * shares * (members - 1) // members


@contextmanager
def as_first_of(ranks: int, device: torch.device) -> Iterator[None]:
    swap = hash_tables.swap

    def mirrored(values: Tensor, *counts_and_group: Any) -> Tensor:
        """Each other rank asks this one for just what this one asks of it."""
        return swap(values, *counts_and_group).copy_(values)

    def on_the_host(exchange: RowExchange, recent: Tensor) -> Any:
        config = exchange.embedding.config
        with unset_fake_temporarily():
            found = Route.of(WantedRows.of(on_host(recent), config, ranks), config, ranks, exchange.group)
        return exchange.along(found, recent)

    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        with (
            mock.patch.object(hash_tables, "swap", mirrored),
            mock.patch.object(RowExchange, "__call__", on_the_host),
        ):
            yield
    finally:
        dist.destroy_process_group()


def batches_of_a_step(config: RunConfig, ranks: int, text: bytes) -> list[Batch]:
    """Rank 0's. Patches come at even distances, of the configured mean size."""
    shape, context = (
        StepShape.fitting(config.rows_per_step, config.rows_per_pass, ranks),
        config.model.context,
    )
    starts, batches = torch.Generator().manual_seed(0), []
    for turn in range(shape.accumulation):
        places = torch.randint(len(text) - context, (len(shape.indices(turn, 0)),), generator=starts).tolist()
        batch = Batch.pack([Segment.of(text[place : place + context - 1]) for place in places])
        batches.append(batch.with_patches(batch.segments.positions % config.patcher.expected_patch_size < 1))
    return batches


def module_of(config: RunConfig, mesh: Mesh, passes: int, scope: ExitStack) -> Module:
    model = new_model(config.model, 0)
    if mesh.device.type == "cpu":
        scope.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
    place_model(model, config, mesh.device, mesh)
    with torch.no_grad():
        for weight in model.parameters():
            local(weight).normal_(std=0.02)
    module = Module(
        LanguageModel(model, None), Optimizer(model, config.optimizer, mesh), Objective(), config.seed
    )
    # Lightning's loop is replaced by `step`, which calls the same hooks.
    module._trainer = SimpleNamespace(
        accumulate_grad_batches=passes,
        world_size=mesh.topology.ranks,
        global_step=0,
        global_rank=0,
        datamodule=None,
    )
    module._device, module._steps, module.log = (
        mesh.device,
        config.trainer.max_steps,
        lambda *_, **__: None,
    )
    return module


def step(module: Module, batches: list[Batch]) -> None:
    for turn, batch in enumerate(batches):
        with torch.autocast(module.device.type, torch.bfloat16):
            loss = module.training_step(batch, turn)
        loss.backward()
    module.on_before_optimizer_step(module.optimizer)
    module.optimizer.step()
    module.optimizer.zero_grad()


def simulate(experiment: str, text: bytes, device: torch.device, *keys: str) -> dict[str, Any]:
    ranks = RANKS[experiment]
    keys = (f"experiment={experiment}", "stage=blt", "trainer.precision=bf16", *keys)
    if device.type == "cpu":
        keys += (
            "trainer.attention=banded",
        )  # It takes the fewest operations, each of which is slow to fake.
    config = stages_of(compose("train", keys))[-1]
    batches, results = batches_of_a_step(config, ranks, text), {}
    with as_first_of(ranks, device), ExitStack() as scope:
        mesh = Mesh(Topology(config.trainer, ranks, PER_NODE), device)
        module = module_of(config, mesh, len(batches), scope)
        if device.type == "cuda":
            batches = [batch.pin_memory() for batch in batches]
            results = measured(module, batches)
        with Collectives(-(-config.model.ngrams.rows // ranks) * config.model.encoder.width) as counted:
            step(module, batches)
    sent = {name: size / 1e9 for name, size in counted.sent.items()}
    return {"passes": len(batches), "collectives": dict(counted.calls), "sent_gb_per_rank": sent} | results


def measured(module: Module, batches: list[Batch]) -> dict[str, float]:
    def step_without_waiting() -> None:
        torch.cuda.set_sync_debug_mode("error")
        step(module, batches)
        torch.cuda.set_sync_debug_mode("default")

    step(module, batches)
    torch.cuda.reset_peak_memory_stats()
    seconds = harness.seconds(step_without_waiting, module.device)
    return {"step_seconds": seconds, "peak_gb": torch.cuda.max_memory_allocated() / 1e9}


def planned(experiment: str, data: str | None) -> dict[str, float]:
    ranks = RANKS[experiment]
    keys = [f"experiment={experiment}", f"trainer.devices={PER_NODE}", f"nodes={ranks // PER_NODE}"]
    with tempfile.TemporaryDirectory() as folder:
        harness.command("plan", *keys, f"data.path={data or 'null'}", f"output={folder}/plan.json")
        plan = read_json(Path(folder, "plan.json"))
    return {
        "sent_gb_per_rank": plan["sent_gb_per_step"]["total"] / ranks,
        "step_seconds": 3600 * plan["time"]["hours_of"]["training"] / plan["run"]["steps"],
        "peak_gb": plan["memory_gb_per_device"]["fsdp"]["typical"],
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--experiments", nargs="+", choices=RANKS, default=list(RANKS))
    arguments, results = parser.parse_args(), {}
    text = harness.text(arguments.data, TEXT_BYTES)
    for name in arguments.experiments:
        results[name] = simulate(name, text, arguments.device) | {"planned": planned(name, arguments.data)}
        if arguments.device.type == "cpu":
            # Every pass then sends the same, whatever its text, so one short pass will do.
            one_pass = simulate(
                name, text, arguments.device, *WHOLE_TABLES, f"trainer.batch_bytes={RANKS[name] * 2**13}"
            )
            sent = {key: size * results[name]["passes"] for key, size in one_pass["sent_gb_per_rank"].items()}
            results[name]["sent_gb_per_rank_with_whole_tables"] = sent
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
