"""Embeddings of hashed byte n-grams."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blt.errors import require, require_at_most, require_positive
from blt.nn.layers import TensorModule, embedding

PRIMES = (1000000007, 5915587277, 1500450271, 3267000013)
LONGEST_NGRAM = 64


@dataclass(frozen=True)
class NgramConfig:
    sizes: tuple[int, ...] = (3, 4, 5, 6, 7, 8)  # Empty for no n-grams.
    rows: int = 500_002
    functions: int = 1
    average: bool = True  # The paper averages the embeddings; the released models sum them.
    dropout: float = 0.0  # The chance that training leaves out an n-gram at a position.
    zero_start: bool = False  # The tables start at zero, so an n-gram that training never saw adds nothing.

    def __post_init__(self) -> None:
        require_positive(self, "rows")
        require_at_most(self, rows=2**40)
        require(all(0 < size <= LONGEST_NGRAM for size in self.sizes), f"sizes must be 1 to {LONGEST_NGRAM}")
        require(0 <= self.dropout < 1, f"dropout must be at least 0 and below 1, not {self.dropout}")
        require(1 <= self.functions <= len(PRIMES), f"functions must be 1 to {len(PRIMES)}")

    @property
    def tables(self) -> int:
        return self.functions * len(self.sizes)

    @property
    def longest(self) -> int:
        return max(self.sizes, default=1)


NO_NGRAMS = NgramConfig(sizes=())


@lru_cache
def hash_coefficients(config: NgramConfig, device: torch.device) -> Tensor:
    """[tables, longest]: the powers of each table's prime, wrapped to int64 and aligned to the newest id."""
    rows = [
        [0] * (config.longest - size) + [(prime**power + 2**63) % 2**64 - 2**63 for power in range(size)]
        for prime in PRIMES[: config.functions]
        for size in config.sizes
    ]
    return torch.tensor(rows, dtype=torch.int64, device=device).view(config.tables, config.longest)


def ngram_hashes(recent: Tensor, config: NgramConfig) -> Tensor:
    """[n, longest] recent ids, oldest first, to [tables, n] rows."""
    return (hash_coefficients(config, recent.device)[:, None] * recent).sum(-1) % config.rows


class HashEmbedding(TensorModule):
    """The embedding of each id, plus those of the n-grams that end with it."""

    def __init__(self, config: NgramConfig, vocab_size: int, width: int) -> None:
        super().__init__()
        self.config, self.width = config, width
        self.ids = embedding(vocab_size, width)
        self.hash_tables = nn.ModuleList(
            embedding(config.rows, width, config.zero_start) for _ in range(config.tables)
        )
        # Set where the tables are sharded: from recent ids to each table's rows.
        self.remote_rows: Callable[[Tensor], Iterable[Tensor]] | None = None

    def forward(self, recent: Tensor) -> Tensor:
        """[n, longest] recent ids to [n, width]."""
        x = self.ids(recent[:, -1])
        if not self.config.tables:
            return x
        for found in (self.remote_rows or self._own_rows)(recent):
            if self.training and self.config.dropout:
                found = found * F.dropout(found.new_ones(len(found), 1), self.config.dropout)
            x = x + found
        return x / (self.config.tables + 1) if self.config.average else x

    def _own_rows(self, recent: Tensor) -> Iterable[Tensor]:
        hashes = ngram_hashes(recent, self.config)
        return (table(rows) for table, rows in zip(self.hash_tables, hashes, strict=True))
