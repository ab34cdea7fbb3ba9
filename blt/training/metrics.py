"""The sums from which a run's metrics follow. They stay on the device until someone asks for a number."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from blt.batch import Batch
from blt.distributed import ranks
from blt.errors import require
from blt.models.output import Output, Term
from blt.nn.processor import has_bf16_units
from blt.training.schedules import StepSizes

Sums = dict[str, Tensor]


@dataclass
class Totals:
    """Since the run's first step."""

    positions: float = 0.0
    patches: float = 0.0
    flops: float = 0.0
    seconds: float = 0.0
    inner_patches: float = 0.0  # Of a second stage.
    # Those under a schedule of patch sizes.
    early_positions: float = 0.0
    early_patches: float = 0.0

    @property
    def patch_size(self) -> float | None:
        return self.positions / self.patches if self.patches else None

    @property
    def own_patch_size(self) -> float | None:
        """Of the steps that had the run's own patcher, which is the one that its model keeps."""
        patches = self.patches - self.early_patches
        return (self.positions - self.early_positions) / patches if patches else None

    @property
    def sizes(self) -> list[float]:
        """What `flops_per_byte` takes."""
        inner = [self.patches / self.inner_patches] if self.inner_patches else []
        return [self.patch_size or 1.0, *inner]


def number(value: Tensor | float, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().to(device, torch.float64)
    return torch.full((), value, dtype=torch.float64, device=device)


def counts_of(terms: Mapping[str, Term], batch: Batch) -> Sums:
    """The scored targets, and the count of each term that has its own."""
    own = {f"count/{name}": term.count for name, term in terms.items() if term.count is not None}
    counts = {"targets": batch.scored.sum(), **own}
    return {key: number(value, batch.inputs.device) * (not batch.is_filler) for key, value in counts.items()}


def added(all_sums: list[Sums], over_ranks: bool = False) -> Sums:
    keys = list(all_sums[0])
    require(
        all(each.keys() == all_sums[0].keys() for each in all_sums),
        "Every pass of a step must give the same loss terms. Give an absent one a total and count of 0.",
    )
    total = torch.stack([torch.stack([each[key] for key in keys]) for each in all_sums]).sum(0)
    return dict(zip(keys, ranks.summed(total) if over_ranks else total, strict=True))


class Metrics:
    def __init__(self, flops_per_byte: Callable[..., float] | None, has_two_stages: bool = False) -> None:
        """`flops_per_byte` is of training, by patch size and context. None if that is unknown."""
        self.flops_per_byte, self.has_two_stages, self.totals = flops_per_byte, has_two_stages, Totals()
        self._passes: list[Sums] = []  # Of the step under way.
        self._unread: list[tuple[int, StepSizes, Sums]] = []
        self._window: Sums = {}  # Of the steps since the last row of the log.

    def add_pass(self, batch: Batch, output: Output, terms: Mapping[str, Term]) -> None:
        is_byte, patches = batch.scored_bytes, output.layouts[0].count if output.layouts else 0
        values: dict[str, Tensor | float] = {
            "byte_nats": (output.losses.detach() * is_byte).sum(),
            "bytes": is_byte.sum(),
            "positions": len(batch),
            "patches": patches,
            **({"inner_patches": output.layouts[1].count} if self.has_two_stages else {}),
            **{f"total/{name}": term.total for name, term in terms.items()},
            **{f"weighted/{name}": term.total.detach() * term.weight for name, term in terms.items()},
        }
        sums = {key: number(value, batch.inputs.device) for key, value in values.items()}
        if batch.is_filler:
            sums = {key: torch.zeros_like(value) for key, value in sums.items()}
        self._passes.append(sums | counts_of(terms, batch))

    def sum_step(self) -> Sums:
        """Over the step's passes, on all ranks."""
        passes, self._passes = self._passes, []
        return added(passes, over_ranks=True)

    def add_step(self, step: int, sums: Sums, grad_norm: Tensor, sizes: StepSizes) -> None:
        sums = sums | {"grad_norm": grad_norm.double(), "steps": number(1, grad_norm.device)}
        self._unread.append((step, sizes, sums))
        self._window = added([self._window, sums]) if self._window.keys() == sums.keys() else sums

    def means(self) -> Sums:
        """Over the steps since `start_window`."""
        sums = self._window
        names = [key.removeprefix("total/") for key in sums if key.startswith("total/")]
        counts = {name: sums.get(f"count/{name}", sums["targets"]).clamp(min=1e-30) for name in names}
        return {
            "loss": torch.stack([sums[f"weighted/{name}"] / counts[name] for name in names]).sum(),
            **{f"loss/{name}": sums[f"total/{name}"] / counts[name] for name in names if len(names) > 1},
            "bpb": sums["byte_nats"] / sums["bytes"].clamp(min=1) / math.log(2),
            "patch_size": sums["positions"] / sums["patches"],
            **({"inner_patch_size": sums["patches"] / sums["inner_patches"]} if self.has_two_stages else {}),
            "grad_norm": sums["grad_norm"] / sums["steps"],
        }

    def start_window(self) -> None:
        self._window = {}

    def read(self) -> Totals:
        """Wait for the device, take in the steps since the last call, and stop at any that diverged."""
        unread, self._unread = self._unread, []
        for step, sizes, on_device in unread:
            sums = dict(zip(on_device, torch.stack(list(on_device.values())).tolist(), strict=True))
            require_finite(
                sum(value for key, value in sums.items() if key.startswith("total/")), "The loss", step
            )
            require_finite(sums["grad_norm"], "The gradient", step)
            own = Totals(sums["positions"], sums["patches"], inner_patches=sums.get("inner_patches", 0.0))
            self.totals.positions += own.positions
            self.totals.patches += own.patches
            self.totals.inner_patches += own.inner_patches
            if sizes.patch_size:
                self.totals.early_positions += own.positions
                self.totals.early_patches += own.patches
            if self.flops_per_byte:
                self.totals.flops += own.positions * self.flops_per_byte(*own.sizes, context=sizes.context)
        return self.totals


def require_finite(value: float, what: str, step: int) -> None:
    require(
        math.isfinite(value),
        f"{what} is {'NaN' if math.isnan(value) else 'infinite'} at step {step}: training has diverged. "
        "Earlier checkpoints are whole; lower optimizer.lr and run again.",
    )


def matmul_rate(device: torch.device, dtype: torch.dtype, repeats: int = 3) -> float:
    """FLOPs per second of a large matrix product: the ceiling that utilisation is measured against."""
    # A GPU gets larger ones until they take long enough to time.
    is_native = dtype == torch.float32 or has_bf16_units(device)
    for size in (1024, 2048, 4096, 8192) if device.type == "cuda" else (1024 if is_native else 256,):
        matrix = torch.randn(size, size, generator=torch.Generator(device), device=device, dtype=dtype)
        fastest = float("inf")
        for _ in range(repeats):
            start = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            fastest = min(fastest, time.perf_counter() - start)
        if fastest > 0.005:
            break
    return 2 * size**3 / fastest
