"""Counts the launches, FLOPs and memory traffic of a training step on a GPU, eager and compiled, with no device.

The step runs on the tests' simulated GPU, with tensors that have no values. An eager operator is taken to read each
input and write each output once. A compiled graph's kernels and their bytes are those that Inductor schedules.
"""

import argparse
import json
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from math import prod
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT))

from tests import simulated_gpu  # noqa: E402


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", default=["eager", "compiled"], choices=["eager", "compiled"])
    parser.add_argument("--keys", nargs="+", default=[], help="further keys of train.py")
    parser.add_argument("--checkout", type=Path, default=ROOT, help="count another commit's code")
    parser.add_argument(
        "--listed", type=int, default=12, help="how many of the largest kinds of kernel to list"
    )
    parser.add_argument("--output", type=Path, help="write the results here as JSON")
    return parser.parse_args()


if __name__ == "__main__" and not os.environ.get("COUNTED_CHECKOUT"):
    if obstacle := simulated_gpu.obstacle():
        sys.exit(f"Cannot count: {obstacle}.")
    checkout = parse_arguments().checkout.absolute()
    environment = simulated_gpu.environment(checkout) | {"COUNTED_CHECKOUT": str(checkout)}
    os.execve(sys.executable, [sys.executable, *sys.argv], environment)

import torch  # noqa: E402
from torch import Tensor  # noqa: E402
from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402
from torch.utils.flop_counter import flop_registry  # noqa: E402

from blt.batch import Batch, Segment  # noqa: E402
from blt.compose import compose  # noqa: E402
from blt.models.build import new_model  # noqa: E402
from blt.nn.config import mean_keys  # noqa: E402
from blt.training.config import RunConfig  # noqa: E402
from blt.training.model import place_model  # noqa: E402
from blt.training.optimizer import Optimizer  # noqa: E402
from blt.training.resolve import stages_of  # noqa: E402
from tests.simulated_gpu import compiler  # noqa: E402

KEYS = (
    "stage=blt",
    "model=blt_base",
    "trainer.batch_bytes=131072",
    "trainer.accelerator=cuda",
)
PATCH_SIZE = 4.5
GPU = torch.device("cuda", 0)


@dataclass
class Cost:
    launches: int = 0
    gb: float = 0.0
    tflop: float = 0.0


def size_of(*values: Any) -> int:
    """An expanded tensor counts as the one that it repeats."""
    return sum(
        each.element_size()
        * prod(size for size, stride in zip(each.shape, each.stride(), strict=True) if stride)
        for each in tree_leaves(values)
        if isinstance(each, Tensor)
    )


def bytes_moved(name: str, arguments: Sequence[Any], options: dict[str, Any], result: Any) -> int:
    if name in ("embedding", "index_select", "index", "gather"):  # Only the rows that are asked for.
        return 2 * size_of(result)
    if name.startswith("_embedding_bag") and "backward" not in name:
        return arguments[1].numel() * size_of(arguments[0][0]) + size_of(result[0])
    if name in ("index_add_", "index_copy_"):
        return (3 if name == "index_add_" else 2) * size_of(arguments[3])
    if name == "_fused_adamw_":  # It writes the gradients back only if it scales them.
        return size_of(arguments[:4]) + (3 + (options.get("grad_scale") is not None)) * size_of(arguments[0])
    if name.startswith("_foreach") and name.endswith("_"):
        return size_of(arguments, arguments[0])
    if name.endswith("_like") or name.startswith("new_") or name in ("zero_", "fill_"):
        return size_of(result)
    if name == "copy_":
        return size_of(arguments)
    return size_of(arguments, {key: value for key, value in options.items() if key != "out"}, result)


def flops_of(operator: Any, arguments: Sequence[Any], options: dict[str, Any], result: Any) -> float:
    if operator.namespace == "torch_attn":
        values = dict(zip((each.name for each in operator._schema.arguments), arguments, strict=False))
        queries, behind = values["query"], values["window_size"][0]
        keys = mean_keys(values["max_q"], behind + 1 if behind >= 0 else None)
        return 4 * queries.numel() * keys * (2.5 if "backward" in operator.__name__ else 1)
    count = flop_registry.get(operator.overloadpacket)
    return count(*arguments, **options, out_val=result) if count else 0


class Counter(TorchDispatchMode):
    """Costs by the kind of kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.costs, self.in_graph = defaultdict[str, Cost](Cost), False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def add(self, name: str, size: int) -> None:
        self.costs[name].launches += 1
        self.costs[name].gb += size / 1e9

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operator(*args, **(options := kwargs or {})), operator.overloadpacket.__name__
        on_gpu = any(isinstance(each, Tensor) and each.is_cuda for each in tree_leaves((args, result)))
        is_free = (
            operator.is_view or "empty" in name or name == "_unsafe_view" or operator.namespace == "prim"
        )
        if on_gpu and not is_free:
            if flops := flops_of(operator, args, options, result):
                self.costs[name].tflop += flops / 1e12
            if not self.in_graph:
                self.add(name, bytes_moved(name, args, options, result))
        return result

    def counted_graph(self, run: Callable[..., Any], inductor: compiler.Inductor) -> Callable[..., Any]:
        kernels, sizes = inductor.schedule(lambda nodes: list(scheduled(nodes))), []

        def counted(*arguments: Any) -> Any:
            # The schedule is for the first call. The optimizer's graph then serves weights of all sizes.
            sizes.append(size_of(arguments))
            for name, size in kernels:
                self.add(name, size * sizes[-1] // sizes[0])
            with self._within_graph():
                return run(*arguments)

        return counted

    @contextmanager
    def _within_graph(self) -> Iterator[None]:
        self.in_graph = True
        yield
        self.in_graph = False


def scheduled(nodes: Sequence[Any]) -> Iterator[tuple[str, int]]:
    """The name and bytes of each kernel of a graph."""
    from torch._inductor.utils import get_fused_kernel_name
    from torch._inductor.virtualized import V

    def size_of_view(view: Any) -> int:
        sizes = (size for size, stride in zip(view.get_size(), view.get_stride(), strict=True) if stride != 0)
        return int(V.graph.sizevars.optimization_hint(prod(sizes)) * view.get_dtype().itemsize)

    for node in nodes:
        if not (size := node.get_read_write_buffers_sizes()):
            continue
        if not node.is_extern():
            yield get_fused_kernel_name(node.get_nodes(), "original_aten"), size
            continue
        # For a view of a buffer, Inductor would count the whole.
        call = node.node
        name = call.op_overload.overloadpacket.__name__ if call.op_overload else type(call).__name__
        yield name, sum(map(size_of_view, call.inputs)) + node.get_write_buffer_sizes()
        if name == "addmm" and len(call.inputs[0].get_size()) == 2:
            # cuBLAS adds in place, so torch first copies the matrix to be added.
            yield "copy_", 2 * size_of_view(call)


def batch_of(config: RunConfig) -> Batch:
    """Full rows, with patches at even distances."""
    batch = Batch.pack([Segment.of(bytes(config.model.context - 1))] * config.rows_per_step)
    return batch.with_patches(batch.segments.positions % PATCH_SIZE < 1)


def count(keys: Sequence[str], listed: int) -> dict[str, Any]:
    config = stages_of(compose("train", [*KEYS, *keys]))[-1]
    model, batch, counter = new_model(config.model, 0), batch_of(config), Counter()
    torch.autograd.set_multithreading_enabled(False)
    with FakeTensorMode(allow_non_fake_inputs=True), compiler.for_each_graph(counter.counted_graph):
        place_model(model, config, GPU, None)
        optimizer, batch = Optimizer(model, config.optimizer), batch.to(GPU)
        with counter:
            with torch.autocast("cuda", torch.bfloat16):
                loss = model.losses(batch).mean()
            loss.backward()
            optimizer.scale_and_clip(torch.ones((), device=GPU))
            optimizer.step()
    costs = {name: asdict(cost) for name, cost in counter.costs.items()}
    largest = sorted(costs, key=lambda name: -costs[name]["gb"])[:listed]
    totals = {key: sum(each[key] for each in costs.values()) for key in asdict(Cost())}
    return totals | {"largest": {name: costs[name] for name in largest}}


def main() -> None:
    arguments = parse_arguments()
    results = {
        way: count([f"trainer.compile={way == 'compiled'}", *arguments.keys], arguments.listed)
        for way in arguments.ways
    }
    for way, result in results.items():
        for name, each in {
            way: result,
            **{f"  {key}": value for key, value in result["largest"].items()},
        }.items():
            print(
                f"{name[:110]:110} {each['launches']:5} launches {each['gb']:6.1f} GB {each['tflop']:5.1f} TFLOP"
            )
    if arguments.output:
        arguments.output.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
