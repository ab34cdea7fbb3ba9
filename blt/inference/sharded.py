"""Loads a model that no single device need hold."""

from contextlib import AbstractContextManager

import torch

from blt.batch import Batch
from blt.distributed import fsdp, lockstep, ranks
from blt.distributed.mesh import Mesh
from blt.distributed.sharding import assign
from blt.distributed.tables import shard_tables, table_rows
from blt.formats.opening import open_model
from blt.inference.language_model import LanguageModel, floating_type
from blt.models.construction import is_built_in, skeleton

CPU = torch.device("cpu")


def load_sharded(
    name: str, mesh: Mesh, dtype: str, trust_code: bool, context: int | None = None
) -> LanguageModel:
    """All ranks must call this, and then make as many passes as each other: see `in_lockstep`."""
    device, values = mesh.device, floating_type(dtype)
    while True:
        stored = open_model(name, trust_code).with_context(context)
        is_empty = is_built_in(stored.config)
        # A user's constructor may keep values that are not saved.
        model = skeleton(stored.config).to(values) if is_empty else stored.load_model(CPU, values)
        shard_tables(model.requires_grad_(False), mesh)
        fsdp.shard(model, model.shard_units(), mesh, None)
        model.to_empty(device=device) if is_empty else model.to(device)
        # A run that is still training may save between one rank's reading and another's.
        if ranks.agree(assign(model, stored.weights.items(CPU, values, table_rows(model)))):
            return LanguageModel(model.eval(), stored.load_patcher(device), stored.patch_size, stored.step)


def in_lockstep(lm: LanguageModel) -> AbstractContextManager[None]:
    """Within this, the ranks may use a sharded model unequally."""
    return lockstep.in_lockstep(lm.model, lambda: lm.model(lm.prepare(Batch.filler())))
