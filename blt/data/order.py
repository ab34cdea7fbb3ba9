"""The order of rows: computed from the seed, never stored."""

from collections.abc import Sequence
from dataclasses import dataclass

from blt.errors import require

_MASK = 2**64 - 1
_BLOCKS_IN_A_GROUP = 256
_BLOCKS_IN_A_STORE = 8192
_MAX_BLOCK_POSITIONS = 2**20
_QUOTA_PERIOD = 10_000


def _mix(*values: int) -> int:
    state = 0
    for value in values:
        state = (state ^ value) * 0x9E3779B97F4A7C15 + 0x632BE59BD9B4E019 & _MASK
        state = (state ^ state >> 31) * 0xBF58476D1CE4E5B9 & _MASK
        state ^= state >> 29
    return state


def permute(index: int, size: int, key: int) -> int:
    """A keyed permutation of range(size): a Feistel network, applied again until it lands in range."""
    half = ((size - 1).bit_length() + 1) // 2
    low = (1 << half) - 1
    while True:
        left, right = index >> half, index & low
        for round_ in range(4):
            left, right = right, left ^ _mix(key + round_, right) & low
        if (index := left << half | right) < size:
            return index


@dataclass(frozen=True)
class RowOrder:
    """Each pass permutes blocks of rows, then the rows within each group of blocks.

    So a short run touches few blocks, and only those need entropies.
    """

    rows: int
    context: int
    seed: int

    @property
    def block_rows(self) -> int:
        return max(min(self.rows // _BLOCKS_IN_A_STORE, _MAX_BLOCK_POSITIONS // self.context), 1)

    def row(self, draw: int) -> int:
        """The row that is read `draw`-th."""
        sweep, index = divmod(draw, self.rows)
        group_rows = self.block_rows * _BLOCKS_IN_A_GROUP
        group, within = divmod(index, group_rows)
        size = min(group_rows, self.rows - group * group_rows)
        index = group * group_rows + permute(within, size, _mix(self.seed, sweep, group + 1))
        slot, offset = divmod(index, self.block_rows)
        return self._block(slot, sweep) * self.block_rows + offset

    def blocks(self, draws: int) -> list[int]:
        """The blocks that the first `draws` rows lie in, and at most a group's worth more."""
        if self.block_rows == 1:
            return sorted(self.row(draw) for draw in range(min(draws, self.rows)))
        groups = -(-draws // (self.block_rows * _BLOCKS_IN_A_GROUP))
        slots = min(groups * _BLOCKS_IN_A_GROUP, -(-self.rows // self.block_rows))
        return sorted(self._block(slot, 0) for slot in range(slots))

    def _block(self, slot: int, sweep: int) -> int:
        whole = self.rows // self.block_rows  # A shorter last block stays last.
        return permute(slot, whole, _mix(self.seed, sweep, 0)) if slot < whole else slot


class Quota:
    """Deals rows to sources in a fixed, evenly spread pattern."""

    def __init__(self, weights: Sequence[float]) -> None:
        self.shares = [round(weight / sum(weights) * _QUOTA_PERIOD) for weight in weights]
        require(all(self.shares), f"Each source's weight must be at least 1/{_QUOTA_PERIOD} of the total.")
        turns = [
            ((turn + 0.5) / share, source, turn)
            for source, share in enumerate(self.shares)
            for turn in range(share)
        ]
        self.pattern = [(source, turn) for _, source, turn in sorted(turns)]

    def draw(self, index: int) -> tuple[int, int]:
        """The source of the run's `index`-th row, and how many rows that source gave before."""
        periods, within = divmod(index, len(self.pattern))
        source, turn = self.pattern[within]
        return source, periods * self.shares[source] + turn

    def draws(self, rows: int) -> list[int]:
        """How many of the run's first `rows` each source gives."""
        periods, within = divmod(rows, len(self.pattern))
        counts = [periods * share for share in self.shares]
        for source, _ in self.pattern[:within]:
            counts[source] += 1
        return counts
