"""A model that no single device need hold: loading it, and letting the ranks do unequal amounts of work with it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from blt.batch import Batch
from blt.distributed import fsdp, ranks
from blt.distributed.hash_tables import exchanges, shard_tables, table_rows
from blt.distributed.launch import Mesh
from blt.distributed.sharding import assign, whole
from blt.formats.load import open_model
from blt.inference.language_model import LanguageModel
from blt.inference.placement import floating_type
from blt.models.build import cast, materialise

CPU = torch.device("cpu")


def load_sharded(
    name: str, mesh: Mesh, dtype: str, trust_code: bool, context: int | None = None
) -> LanguageModel:
    """All ranks must call this, and then make as many passes as each other: see `in_lockstep`."""
    device, values = mesh.device, floating_type(dtype)
    while True:
        stored = open_model(name, trust_code).with_context(context)
        cast(model := stored.skeleton(), values)
        shard_tables(model.requires_grad_(False), mesh)
        fsdp.shard(model, model.shard_units(), mesh, None)
        materialise(model, device)
        # A run that is still training may save between one rank's reading and another's.
        if ranks.agree(assign(model, stored.weights.items(CPU, values, table_rows(model)))):
            return LanguageModel(model.eval(), stored.load_patcher(device), stored.patch_size, stored.step)


@contextmanager
def in_lockstep(lm: LanguageModel) -> Iterator[None]:
    """A rank that leaves the block keeps serving the others, until they have all left it."""
    model = lm.model
    services: list[Callable[[], object]] = []

    def announced(work: Callable[..., Any], service: Callable[[], object]) -> Callable[..., Any]:
        """`work` on one rank makes the idle ones do `service`."""
        services.append(service)
        return partial(_announce, len(services) - 1, work)

    with ExitStack() as scope:
        if fsdp.is_sharded(model):
            hook = announced(lambda *_: None, lambda: model(lm.prepare(Batch.filler())))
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
