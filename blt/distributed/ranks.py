"""Collectives that also work in a single process."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from blt.errors import BLTError

T = TypeVar("T")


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
    total = tensor.to("cuda" if dist.get_backend() == "nccl" else "cpu", copy=True)
    dist.all_reduce(total)
    return total.to(tensor.device)


def gathered(value: T) -> list[T]:
    """Every rank's value, in the order of the ranks."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def agree(value: object) -> bool:
    return all(each == value for each in gathered(value))


def on_first(work: Callable[[], T]) -> T:
    """Do `work` on rank 0, and give every rank its result or its complaint."""
    if world_size() == 1:
        return work()
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome = [work()]
        except BLTError as error:
            outcome = [error]
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], BLTError):
        outcome[0].relayed = rank() != 0
        raise outcome[0]
    result: T = outcome[0]
    return result


def progress(items: Iterable[T], label: str, unit: str, total: int | None = None) -> Iterable[T]:
    """A progress bar on rank 0, for work that lasts long enough to need one."""
    return tqdm(
        items, label, total, unit=unit, disable=rank() != 0, delay=1, mininterval=1, leave=total is not None
    )


def take_from_first(tensors: Iterable[Tensor]) -> None:
    """Overwrite each with rank 0's."""
    for tensor in tensors if world_size() > 1 else ():
        dist.broadcast(tensor, 0)
