"""Where the latent model helps: the loss by place in a patch and by patch length, with its output and without."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from blt.batch import Batch
from blt.distributed import ranks
from blt.documents import Document
from blt.errors import require
from blt.evaluation.bits_per_byte import this_ranks_batches
from blt.inference.language_model import LanguageModel
from blt.models.base import evaluating

_MOST = 12  # Later places and longer patches count with this one.


@torch.no_grad()
def latent_use(
    lm: LanguageModel, documents: Callable[[], Iterable[Document]], batch_bytes: int
) -> dict[str, Any]:
    """Without it, each patch has the mean of all patches' states. Zeros would be unlike anything that it has seen."""
    model, layer = lm.model, lm.model.state_layers().get("patches")
    require(
        layer is not None,
        f"A model of kind {model.config.kind} has no latent layer whose output could be left out.",
    )
    assert layer is not None

    def batches() -> Iterator[Batch]:
        return map(lm.prepare, this_ranks_batches(documents(), model.config.context, batch_bytes))

    sums, total, count = torch.zeros(3, 2, _MOST, dtype=torch.float64), torch.zeros(()), 0
    with evaluating(model):
        for batch in batches():
            output = model.run(batch, with_states=True)
            layout = output.layouts[0]
            read = output.states["patches"][layout.read[batch.scored_bytes]]
            total, count = total + read.double().sum(0).cpu(), count + len(read)
            sums[0] += _by_bin(torch.ones_like(output.losses), batch, layout.ends)
            sums[1] += _by_bin(output.losses, batch, layout.ends)
        mean = ranks.summed(total) / max(sum(ranks.gathered(count)), 1)
        with layer.register_forward_hook(lambda _, __, states: mean.to(states).expand_as(states)):
            for batch in batches():
                output = model.run(batch)
                sums[2] += _by_bin(output.losses, batch, output.layouts[0].ends)
    views = zip(("by_position", "by_patch_length"), ranks.summed(sums).permute(1, 2, 0).tolist(), strict=True)
    return {
        view: {
            f"{index}{'+' * (index == _MOST)}": {
                "bytes": int(size),
                "bpb": own / size / math.log(2),
                "bpb_without": without / size / math.log(2),
            }
            for index, (size, own, without) in enumerate(bins, 1)
            if size
        }
        for view, bins in views
    }


def _by_bin(values: Tensor, batch: Batch, ends: Tensor) -> Tensor:
    """[2, bins]: summed by each target's place in its patch, and by that patch's length within its window."""
    patch = ends.cumsum(0) - 1  # The position that ends a patch predicts the first byte of the next.
    place = torch.arange(len(ends), device=ends.device) - ends.nonzero()[:, 0][patch]
    length = torch.bincount(patch)[patch]
    own = (values * batch.scored_bytes).double()
    return torch.stack(
        [torch.bincount(each.clamp(max=_MOST - 1), own, _MOST) for each in (place, length - 1)]
    ).cpu()
