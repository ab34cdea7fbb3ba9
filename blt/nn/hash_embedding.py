"""Embeddings of hashed byte n-grams, and of the ids that they recall.

An n-gram recalls the id that came next, the last time that it came up in its segment. An induction head learns to look
this up, and here it costs no FLOPs. A new n-gram recalls 0, and so does an input of 0, which pads a segment's start.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blt.batch import Batch, Segments
from blt.compiling import between_graphs
from blt.errors import require, require_at_most, require_positive
from blt.nn.cache import Array
from blt.nn.int8 import Int8Table, summed_entries
from blt.nn.kernels import table_lookup
from blt.nn.layers import TensorModule, embedding, is_plain_table

PRIMES = (1000000007, 5915587277, 1500450271, 3267000013)
LONGEST_NGRAM = 64
_HASH_BASE = 0x61C8_8646_80B5_83EB


@dataclass(frozen=True)
class NgramConfig:
    sizes: tuple[int, ...] = (3, 4, 5, 6, 7, 8)  # Empty for no n-grams.
    rows: int = 500_002
    functions: int = 1
    average: bool = True  # The paper averages the embeddings; the released models sum them.
    dropout: float = 0.0  # The chance that training leaves out an n-gram at a position.
    zero_start: bool = False  # The tables start at zero, so an n-gram that training never saw adds nothing.
    recall: tuple[int, ...] = ()  # Also embeds the id that last followed the n-gram of each of these sizes.

    def __post_init__(self) -> None:
        require_positive(self, "rows")
        require_at_most(self, rows=2**40)
        for name, sizes in (("sizes", self.sizes), ("recall", self.recall)):
            require(all(0 < size <= LONGEST_NGRAM for size in sizes), f"{name} must be 1 to {LONGEST_NGRAM}")
        require(
            list(self.recall) == sorted(set(self.recall)), "recall must be in rising order, with no repeats"
        )
        require(0 <= self.dropout < 1, f"dropout must be at least 0 and below 1, not {self.dropout}")
        require(1 <= self.functions <= len(PRIMES), f"functions must be 1 to {len(PRIMES)}")

    @property
    def tables(self) -> int:
        return self.functions * len(self.sizes)

    @property
    def longest(self) -> int:
        return max(self.sizes, default=1)

    @property
    def are_used(self) -> bool:
        return bool(self.sizes or self.recall)

    def ids_for_a_step(self, entries: int) -> int:
        """How many recent ids the embedding reads in generation, in rows of so many entries."""
        return max(self.longest, entries + max(self.recall) if self.recall else 0)


NO_NGRAMS = NgramConfig(sizes=())


def _coefficients(config: NgramConfig, device: torch.device) -> Tensor:
    """[tables, longest]: the powers of each table's prime, wrapped to int64 and aligned to the newest id."""
    rows = [
        [0] * (config.longest - size) + [(prime**power + 2**63) % 2**64 - 2**63 for power in range(size)]
        for prime in PRIMES[: config.functions]
        for size in config.sizes
    ]
    return torch.tensor(rows, dtype=torch.int64, device=device).view(config.tables, config.longest)


hash_coefficients = lru_cache(_coefficients)


def ngram_hashes(recent: Tensor, config: NgramConfig) -> Tensor:
    """[n, longest or more] recent ids, oldest first, to [tables, n] rows."""
    coefficients = (_coefficients if torch.compiler.is_compiling() else hash_coefficients)(
        config, recent.device
    )
    return (coefficients[:, None] * recent[:, -config.longest :]).sum(-1) % config.rows


class Recall(TensorModule):
    """Embeds recalled ids, those of each size in rows of its own."""

    layers_in_steps = ("table",)

    def __init__(self, config: NgramConfig, vocab_size: int, width: int) -> None:
        super().__init__()
        self.config, self.vocab_size = config, vocab_size
        self.table = embedding(len(config.recall) * vocab_size, width, zero=True)

    def in_batch(self, batch: Batch) -> Tensor:
        return batch.segments.on_whole(partial(recalled_in_segments, sizes=self.config.recall), batch.inputs)

    def forward(self, recalled: Tensor) -> Tensor:
        rows = recalled + self.vocab_size * torch.arange(recalled.shape[1], device=recalled.device)
        return summed_entries(self.table, rows)


class HashEmbedding(TensorModule):
    """The embedding of each id, plus those of the n-grams that end with it, and of the ids that it recalls."""

    layers_in_steps = ("ids", "hash_tables", "recall")

    def __init__(self, config: NgramConfig, vocab_size: int, width: int) -> None:
        super().__init__()
        self.config, self.width = config, width
        self.ids = embedding(vocab_size, width)
        self.hash_tables = nn.ModuleList(
            embedding(config.rows, width, config.zero_start) for _ in range(config.tables)
        )
        self.recall = Recall(config, vocab_size, width) if config.recall else None
        # Set where the host finds the rows: from recent ids to the rows fetched, and their [n, tables] places.
        self.remote_rows: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None

    def of(self, batch: Batch) -> Tensor:
        return self._of_on_the_host(batch) if self.remote_rows else self._of(batch)

    def _of(self, batch: Batch) -> Tensor:
        recent = batch.recent_ids(self.config.longest)
        return self(recent, self.recall.in_batch(batch)) if self.recall else self(recent)

    _of_on_the_host = between_graphs(_of)

    def forward(self, recent: Tensor, recalled: Tensor | None = None) -> Tensor:
        """[n, longest] recent ids to [n, width]. To find what is `recalled` itself, it needs `ids_for_a_step` of them."""
        config = self.config
        # First, as a graph may end in it, and what came before would be one more.
        ngrams = self._ngrams(recent) if config.tables else None
        x = self.ids(recent[:, -1])
        if self.recall:
            if recalled is None:
                recalled = recalled_by_the_last(recent, config.recall, torch)
            x = x + self.recall(recalled)
        if ngrams is None:
            return x
        x = x + ngrams
        return x / (config.tables + 1) if config.average else x

    def _ngrams(self, recent: Tensor) -> Tensor:
        config, shares = self.config, None
        if self.training and config.dropout:
            shares = F.dropout(
                torch.ones(recent.shape[0], config.tables, device=recent.device), config.dropout
            )
        if self.remote_rows:
            rows, places = self.remote_rows(recent)
            rows = self._widened(rows)
            return F.embedding_bag(places, rows, mode="sum", per_sample_weights=_like(rows, shares))
        look_up = self._sparse_rows if self.is_sparse else self._own_rows
        return look_up(ngram_hashes(recent, config), shares)

    def _own_rows(self, hashes: Tensor, shares: Tensor | None) -> Tensor:
        # The compiler fuses the separate look-ups.
        if (
            not torch.compiler.is_compiling()
            and (weights := self.plain_weights())
            and table_lookup.are_joined(weights)
        ):
            return table_lookup.summed_rows(weights, hashes.T, _like(weights[0], shares), self.is_sparse)
        found = [table(rows) for table, rows in zip(self.hash_tables, hashes.unbind(), strict=True)]
        if shares is not None:
            found = [each * share for each, share in zip(found, shares[..., None].unbind(1), strict=True)]
        total: Tensor = sum(found[1:], self._widened(found[0]))
        return total

    _sparse_rows = between_graphs(_own_rows)  # A graph cannot give sparse gradients.

    def _widened(self, rows: Tensor) -> Tensor:
        """Frozen tables may be in bf16, and their sum must not be."""
        return rows.to(torch.promote_types(rows.dtype, self._dtype))

    @property
    def _dtype(self) -> torch.dtype:
        """The `weight` of a table in int8 would be a whole copy."""
        return torch.float32 if isinstance(self.ids, Int8Table) else self.ids.weight.dtype

    def ngrams_by_weight(self) -> dict[str, object]:
        """What each table is for, which its shape does not tell."""
        tables = enumerate(product(range(self.config.functions), self.config.sizes))
        return {f"hash_tables.{index}.weight": each for index, each in tables} | {
            "recall.table.weight": self.config.recall
        }

    @property
    def is_sparse(self) -> bool:
        return getattr(self.hash_tables[0], "sparse", False)

    def plain_weights(self) -> list[Tensor]:
        """The tables' weights, unless a table is replaced, hooked or tied, or they are kept in less precision."""
        weights: list[Tensor] = [*self.hash_tables.parameters()]
        is_alike = all(each.dtype == self._dtype for each in weights)
        return (
            weights
            if is_alike and len(weights) == self.config.tables and all(map(is_plain_table, self.hash_tables))
            else []
        )


def _like(weight: Tensor, shares: Tensor | None) -> Tensor | None:
    return None if shares is None else shares.to(weight.dtype)


def recalled_in_segments(inputs: Tensor, segments: Segments, sizes: Sequence[int]) -> Tensor:
    """For every position. A stable sort by 64-bit hash puts each just after the last with its segment and n-gram."""
    recent, following = segments.recent(inputs, sizes[-1]), inputs.roll(-1)
    hashes = [segments.starts.cumsum(0)]
    for size in range(1, sizes[-1] + 1):
        hashes.append(hashes[-1] * _HASH_BASE + recent[:, -size])
    ordered, order = torch.stack([hashes[size] for size in sizes]).sort(dim=1, stable=True)
    ids = following[order[:, :-1]] * (ordered[:, 1:] == ordered[:, :-1])
    return (torch.empty_like(order).scatter_(1, order, F.pad(ids, (1, 0))) * (inputs != 0)).T.contiguous()


def recalled_by_the_last(history: Array, sizes: Sequence[int], xp: Any) -> Array:
    """For a step of generation, in torch or NumPy. Each row is a segment so far, after at least `sizes[-1]` zeros."""
    past, found = xp.flip(history, (1,)), []
    rows, matches = xp.arange(past.shape[0], device=past.device), past[:, :1] != 0
    for size in range(1, sizes[-1] + 1):
        matches = (past[:, size:] == past[:, size - 1 : size]) & matches[:, : past.shape[1] - size]
        if size in sizes:
            latest = xp.asarray(matches, dtype=xp.uint8).argmax(1)  # The first of equals.
            found.append(past[rows, latest] * matches[rows, latest])
    return xp.stack(found, 1)
