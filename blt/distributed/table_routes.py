"""Which rows of the hash tables a pass reads, and where they come from. The hosts work this out alone."""

import zlib
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor

from blt.distributed.ranks import Group
from blt.nn.hash_embedding import NgramConfig, ngram_hashes


def checksum(recent: Tensor) -> int:
    return zlib.crc32(recent.contiguous().numpy().tobytes())


class WantedRows(NamedTuple):
    keys: Tensor  # Each row once, sorted by the rank that holds it, and then by its table.
    places: Tensor  # [n, tables]: where each position's rows lie among those
    checksum: int  # Of the ids that they were found for.

    @classmethod
    def of(cls, recent: Tensor, config: NgramConfig, ranks: int) -> Self:
        size, hashes = -(-config.rows // ranks), ngram_hashes(recent, config).T
        keys = (hashes // size * config.tables + torch.arange(config.tables)) * size + hashes % size
        distinct, places = keys.contiguous().unique(return_inverse=True)
        return cls(distinct, places, checksum(recent))


class Merge(NamedTuple):
    """How a pass's rows join those that a table's sparse gradient has already."""

    earlier: Tensor | None
    rows: Tensor  # All of them, sorted.
    places: Tensor  # Where the earlier ones, and then the pass's, lie among those.

    @classmethod
    def of(cls, earlier: Tensor | None, new: Tensor) -> Self:
        listed = new if earlier is None else torch.cat([earlier, new])
        return cls(earlier, *listed.unique(return_inverse=True))


@dataclass(frozen=True)
class Route:
    """Which rows go where in one pass."""

    places: Tensor  # [n, tables]: where each position's rows lie among those that this rank gets
    checksum: int
    asked: list[int]  # How many rows this rank gets from each.
    served: list[int]  # How many it sends to each.
    slots: list[Tensor]  # For each table: where its rows lie among those sent,
    rows: list[Tensor]  # and in this rank's shard.
    merges: list[Merge] | None = None  # For sparse gradients, if the passes before this one are known.

    @classmethod
    def of(cls, wanted: WantedRows, config: NgramConfig, ranks: int, group: Group) -> Self:
        """All ranks of the group must call this together. With no group, the one rank serves itself."""
        size = -(-config.rows // ranks)
        asked = torch.bincount(wanted.keys // (config.tables * size), minlength=ranks)
        served = swap(asked, [1] * ranks, [1] * ranks, group).tolist()
        requests = swap(wanted.keys, asked.tolist(), served, group)
        tables = requests // size % config.tables
        slots = [(tables == table).nonzero()[:, 0] for table in range(config.tables)]
        rows = [requests[each] % size for each in slots]
        return cls(wanted.places, wanted.checksum, asked.tolist(), served, slots, rows)

    def after(self, previous: "Route | None") -> Self:
        """With its merges, as the pass that follows `previous` in a step, or as the first."""
        earlier = [each.rows for each in previous.merges] if previous and previous.merges else None
        merges = [Merge.of(earlier[table] if earlier else None, rows) for table, rows in enumerate(self.rows)]
        return replace(self, merges=merges)

    def merge(self, table: int, earlier: Tensor | None) -> Merge:
        """The one that was worked out ahead, if the gradient holds the rows that it expected."""
        if self.merges and self.merges[table].earlier is earlier:
            return self.merges[table]
        return Merge.of(earlier, self.rows[table])

    def pin_memory(self) -> Self:
        merges = self.merges and [
            Merge(earlier, rows.pin_memory(), places.pin_memory()) for earlier, rows, places in self.merges
        ]
        slots, rows = ([each.pin_memory() for each in column] for column in (self.slots, self.rows))
        return replace(self, places=self.places.pin_memory(), slots=slots, rows=rows, merges=merges)


def swap(values: Tensor, sent: list[int], received: list[int], group: Group) -> Tensor:
    if group is None:
        return values
    result = values.new_empty(sum(received), *values.shape[1:])
    dist.all_to_all_single(result, values, received, sent, group)
    return result
