"""Collectives that also work in a single process."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from blt.errors import BLTError, first_line

T = TypeVar("T")
Group = dist.ProcessGroup | None  # Of all ranks, for a thread that must not use the default one.


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def barrier() -> None:
    if world_size() > 1:
        dist.barrier()


def summed(tensor: Tensor) -> Tensor:
    """The sum over ranks."""
    if world_size() == 1:
        return tensor
    total = tensor.to("cuda" if dist.get_backend() == "nccl" else tensor.device, copy=True)
    dist.all_reduce(total)
    return total.to(tensor.device)


def gathered(value: T, group: Group = None) -> list[T]:
    """Every rank's value, in the order of the ranks."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value, group)
    return values


def agree(value: object) -> bool:
    return all(each == value for each in gathered(value))


def on_first(work: Callable[[], T], group: Group = None) -> T:
    """Do `work` on rank 0, and give every rank its result or its failure."""
    if world_size() == 1:
        return work()
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome = [work()]
        except Exception as error:
            # Only its words are sent, since not every exception survives pickling.
            kind = type(error) if isinstance(error, BLTError) else BLTError
            dist.broadcast_object_list([kind(str(error) or first_line(error))], group=group)
            raise
    dist.broadcast_object_list(outcome, group=group)
    if isinstance(outcome[0], BLTError):
        outcome[0].relayed = rank() != 0
        raise outcome[0]
    result: T = outcome[0]
    return result


_wants_bars = ContextVar("wants_bars", default=True)


@contextmanager
def progress_bars(are_wanted: bool) -> Iterator[None]:
    before = _wants_bars.set(are_wanted)
    try:
        yield
    finally:
        _wants_bars.reset(before)


def draws_bars() -> bool:
    """Never into a log file. A notebook shows them, though it is no terminal."""
    return _wants_bars.get() and rank() == 0 and (sys.stderr.isatty() or "ipykernel" in sys.modules)


def progress_bar(label: str, unit: str, total: int | None, items: Iterable[Any] | None = None) -> "tqdm[Any]":
    """For work that lasts long enough to need one."""
    return tqdm(
        items,
        label,
        total,
        unit=unit,
        disable=not draws_bars(),
        delay=1,
        mininterval=1,
        leave=total is not None,
    )


def progress(items: Iterable[T], label: str, unit: str, total: int | None = None) -> Iterable[T]:
    return progress_bar(label, unit, total, items)


def take_from_first(tensors: Iterable[Tensor]) -> None:
    """Overwrite each with rank 0's."""
    for tensor in tensors if world_size() > 1 else ():
        dist.broadcast(tensor, 0)
