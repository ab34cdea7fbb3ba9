"""`store_frozen`: runs a model's frozen part once over the rows of a run, and has training read the result."""

import torch

from blt.batch import Batch
from blt.config.schema import stable
from blt.data.entropy_store import weights_digest
from blt.data.frozen_store import FrozenStore, Row
from blt.data.rows import Mixture
from blt.distributed.hash_tables import table_rows
from blt.errors import BLTError
from blt.inference.language_model import LanguageModel
from blt.models.base import evaluating
from blt.nn.processor import has_bf16_units
from blt.training.config import RunConfig


def with_frozen_outputs(config: RunConfig, lm: LanguageModel, mixture: Mixture, steps: range) -> Mixture:
    """For the rows of those steps. All ranks must call this."""
    model, part = lm.model, lm.model.frozen_part()
    if part is None or table_rows(part):
        raise BLTError(
            "store_frozen needs a converted model whose teacher is frozen and whole on each rank, and whose projection "
            "is frozen and has never trained.\nSet store_frozen=false."
        )
    # The store keeps only 8 bits of each value, and bf16 is much faster, also on a CPU.
    precision = config.trainer.precision
    is_narrow = precision == "bf16" or (precision == "auto" and has_bf16_units(model.device))
    dtype = torch.bfloat16 if is_narrow else torch.float32
    shared = {
        "weights": weights_digest(part),
        "model": stable(getattr(part, "config", None)),
        "patcher": lm.patcher and weights_digest(lm.patcher),
        "precision": str(dtype),
    }
    store = FrozenStore(config.cache_dir, shared)

    @torch.no_grad()
    def compute(row: Row) -> dict[str, torch.Tensor]:
        batch = lm.prepare(Batch.pack(row))
        with evaluating(model), torch.autocast(model.device.type, dtype, enabled=is_narrow):
            return dict(model.frozen_outputs(batch))

    first, last = (mixture.draws(config.rows_in(step)) for step in (steps.start, steps.stop))
    for grid, start, stop in zip(mixture.grids, first, last, strict=True):
        draws = range(start, min(stop, (start // grid.rows + 2) * grid.rows))
        store.fill(list(dict.fromkeys(map(grid.order.row, draws))), grid.segments, compute)
    return mixture.with_frozen(store)
