"""What the benchmarks share: their model shape, the peer, timing and reporting."""

import argparse
import csv
import json
import multiprocessing
import os
import platform
import random
import socket
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from blt import cli
from blt.data.config import Source
from blt.data.files.discovery import find_files
from blt.data.files.formats import read_file
from blt.formats.export import transformers_form
from blt.models.blt.config import CrossAttentionConfig
from blt.models.blt.model import BLTConfig
from blt.models.build import initialised
from blt.models.byte_lm import ByteLMConfig
from blt.nn.config import TransformerConfig
from blt.nn.hash_embedding import NgramConfig
from blt.patching.entropy import EntropyConfig, EntropyPatcher

PATCH_SIZE = 4.5
CPU = torch.device("cpu")


def parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--data", help="a file or folder of text; by default the built-in corpus")
    parser.add_argument("--output", type=Path, help="write the results here as JSON")
    return parser


def text(path, size):
    data = bytearray()
    for file in find_files(path):
        for record in read_file(file, Source()):
            data += b"".join(record.chunks)
            if len(data) >= size:
                return bytes(data[:size])
    raise SystemExit(f"{path} holds fewer than {size} bytes.")


def blt_config(context, rows=20_000):
    def local(layers):
        return TransformerConfig(layers, width=128, heads=4, window=512, ffn_multiple=32)

    return BLTConfig(
        context=context,
        encoder=local(1),
        latent=TransformerConfig(layers=6, width=256, heads=4, ffn_multiple=32),
        decoder=local(3),
        ngrams=NgramConfig(rows=rows, average=False),
        cross_attention=CrossAttentionConfig(k=2, residual_scale=2.0),
    )


def entropy_patcher(context, threshold=None):
    config = ByteLMConfig(context=context, layers=2, width=64, heads=2, window=512, ffn_multiple=32)
    return EntropyPatcher(EntropyConfig(threshold=threshold), initialised(config, seed=0))


def peer(model, patcher):
    """transformers' BltForCausalLM, with the same weights."""
    from transformers import BltConfig, BltForCausalLM

    config, tensors = transformers_form(model, patcher)
    other = BltForCausalLM(BltConfig(**config))
    other.load_state_dict(tensors)
    return other.to(model.device)


def seconds(work: Callable[[], object], device):
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def race(contenders, device, repeats, warm_ups=1):
    """Median seconds of each. They take turns, so that a change in the machine's speed hits all alike."""
    rounds = [
        {name: seconds(work, device) for name, work in contenders.items()} for _ in range(warm_ups + repeats)
    ]
    return {name: statistics.median(each[name] for each in rounds[warm_ups:]) for name in contenders}


def peak_bytes(work, device):
    """The most that tensors made during `work` take at once."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        work()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


def in_new_process(function, *arguments):
    """Seconds, and the peak of resident memory above the idle process's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, function, *arguments).result()


def _measured(function, *arguments):
    idle, start = resident_bytes("VmRSS"), time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start, resident_bytes("VmHWM") - idle


def command(*arguments):
    """Run `blt …` in this process."""
    with mock.patch.object(sys, "argv", ["blt", *arguments]):
        cli.main()


def logged(run: Path, metric: str) -> list[float]:
    lines = (run / "metrics.csv").read_text().splitlines() if (run / "metrics.csv").exists() else []
    return [float(row[metric]) for row in csv.DictReader(lines) if row.get(metric)]


def logged_median(run: Path, metric: str) -> float:
    return statistics.median(logged(run, metric))


def free_port() -> int:
    """Below those that the system gives to any connection, which could take it before it is used."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port := random.SystemRandom().randrange(25000, 32000)))
            return port


def report(results, arguments):
    device = arguments.device
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    results = results | {"hardware": hardware, "threads": torch.get_num_threads(), "torch": torch.__version__}
    document = json.dumps(results, indent=2, default=str)
    print(document)
    if arguments.output:
        arguments.output.write_text(document + "\n")


def resident_bytes(key: str) -> int:
    """VmRSS is the present size of this process, and VmHWM its peak."""
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0])


def on_ranks(work: Callable[[], Any], ranks: int, per_node: int | None = None) -> list[Any]:
    """What `work` returns in each of some processes that have torchrun's environment."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["blt.training.fit", "blt.api", "torch._dynamo"])
    shared = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": per_node or ranks}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with ExitStack() as scope:
        futures = []
        for rank in range(ranks):
            node, local = divmod(rank, per_node or ranks)
            own = shared | {"RANK": rank, "GROUP_RANK": node, "LOCAL_RANK": local}
            pool = scope.enter_context(ProcessPoolExecutor(1, context))
            futures.append(pool.submit(_as_rank, work, {key: str(value) for key, value in own.items()}))
        return [future.result() for future in futures]


def _as_rank(work: Callable[[], Any], environment: dict[str, str]) -> Any:
    os.environ.update(environment)
    torch.set_num_threads(max(torch.get_num_threads() // int(environment["WORLD_SIZE"]), 1))
    return work()
