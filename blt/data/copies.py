"""What is known of the held-out text that training holds too."""

from dataclasses import dataclass

from blt.data.store import ByteStore


@dataclass(frozen=True)
class Copies:
    share: float
    kept: list[tuple[int, int]] | None = None  # The positions to score. None for all.

    def left_of(self, valid: ByteStore) -> ByteStore:
        if self.kept is None:
            return valid
        return ByteStore.of([shard for span in self.kept for shard in valid.part(*span).trimmed_shards()])
