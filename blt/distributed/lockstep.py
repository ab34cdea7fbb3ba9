"""Lets ranks do unequal amounts of work with a model whose every pass needs all of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from blt.distributed import fsdp, ranks
from blt.distributed.tables import exchanges


@contextmanager
def in_lockstep(model: nn.Module, idle_pass: Callable[[], object]) -> Iterator[None]:
    """A rank that leaves the block keeps serving the others, until they have all left it."""
    services: Sequence[Callable[[], object]]
    with ExitStack() as scope:
        if fsdp.is_sharded(model):
            services = [idle_pass]
            scope.enter_context(model.register_forward_pre_hook(partial(_announce, 0), prepend=True))
        else:
            tables = list(exchanges(model).values())
            services = [each.ask_for_nothing for each in tables]
            for index, each in enumerate(tables):
                each.embedding.remote_rows = partial(_announced, index, each)
                scope.callback(setattr, each.embedding, "remote_rows", each)
        yield
    with torch.no_grad():
        while services and (wanted := max(ranks.gathered(-1))) >= 0:
            services[wanted]()


def _announce(service: int, *_: Any) -> None:
    ranks.gathered(service)


def _announced(service: int, look_up: Callable[[Tensor], Any], recent: Tensor) -> Any:
    _announce(service)
    return look_up(recent)
