"""Lets ranks do unequal amounts of work with a model whose every pass needs all of them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from blt.distributed import fsdp, ranks
from blt.distributed.sharding import whole
from blt.distributed.tables import exchanges, table_rows


@contextmanager
def in_lockstep(model: nn.Module, idle_pass: Callable[[], object]) -> Iterator[None]:
    """A rank that leaves the block keeps serving the others, until they have all left it."""
    services: list[Callable[[], object]] = []

    def announced(work: Callable[..., Any], service: Callable[[], object]) -> Callable[..., Any]:
        """`work` on one rank makes the idle ones do `service`."""
        services.append(service)
        return partial(_announce, len(services) - 1, work)

    with ExitStack() as scope:
        if fsdp.is_sharded(model):
            hook = announced(lambda *_: None, idle_pass)
            scope.enter_context(model.register_forward_pre_hook(hook, prepend=True))
        elif tables := exchanges(model).values():
            gather = partial(_gathered, model, list(table_rows(model)))
            for each in tables:
                each.embedding.remote_rows = announced(each, each.ask_for_nothing)
                scope.callback(setattr, each.embedding, "remote_rows", each)
            vars(model)["whole_tables"] = announced(gather, gather)  # For saving.
            scope.callback(vars(model).pop, "whole_tables")
        yield
    with torch.no_grad():
        while services and (wanted := max(ranks.gathered(-1))) >= 0:
            services[wanted]()


def _gathered(model: nn.Module, names: list[str]) -> dict[str, Tensor]:
    return {name: whole(model.get_parameter(name).detach()).cpu() for name in names}


def _announce(service: int, work: Callable[..., Any], *arguments: Any) -> Any:
    ranks.gathered(service)
    return work(*arguments)
