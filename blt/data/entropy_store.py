"""Caches the entropy model's output for the blocks that a run reads: one float16 file per block.

Since version 2, a file ends with a checksum for each of its rows.
"""

import hashlib
import logging
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from blt.batch import Batch
from blt.config.schema import stable
from blt.data.rows import Grid
from blt.distributed import ranks
from blt.io.files import atomic_file, digest, write_json
from blt.patching.entropy_model import EntropyPass

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
_KEY_VERSION = 1  # Not the format's, or a new format would orphan the old stores.
_SECONDS_A_ROUND = 60.0
_STORED = np.dtype("<f2")


def weights_digest(module: nn.Module) -> str:
    state = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        state.update(name.encode())
        state.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return state.hexdigest()


class EntropyStore:
    def __init__(self, cache_dir: Path, grid: Grid, entropy: EntropyPass) -> None:
        assert entropy.model is not None
        self.grid, self.entropy = grid, entropy
        # The rule and the threshold are not here: changing them needs no new pass.
        self.key = {
            "format_version": _KEY_VERSION,
            "data": grid.store.digest,
            "context": grid.context,
            "block_rows": grid.order.block_rows,
            "model": stable(entropy.model.config),
            "weights": weights_digest(entropy.model),
            "reset_at_newline": entropy.reset_at_newline,
        } | ({"precision": "bf16"} if entropy.in_bf16 else {})
        self.folder = cache_dir.absolute() / "entropies" / digest(self.key)

    def row(self, row: int) -> np.ndarray:
        grid, block = self.grid, row // self.grid.order.block_rows
        first, size = grid.block(block).start, 2 * (grid.edge(row + 1) - grid.edge(row))
        places = 2 * (grid.edge(row) - grid.edge(first)), 2 * self.positions(block) + 4 * (row - first)
        with suppress(FileNotFoundError), self._file(block).open("rb") as file:
            file.seek(places[0])
            data = file.read(size)
            file.seek(places[1])
            if len(data) == size and file.read(4) in (_checksum(data), b""):
                return np.frombuffer(data, _STORED)
        return self._mended(row, block, places)

    @torch.no_grad()
    def _mended(self, row: int, block: int, places: tuple[int, int]) -> np.ndarray:
        """Just this row, since it may be a loader that meets the damage, and that has no GPU."""
        log.error(f"Warning: {self._file(block)} is damaged, and a row of it is being computed again.")
        values = next(self._rows(iter([row]), self.entropy, torch.device("cpu")))
        with suppress(OSError), self._file(block).open("rb+") as file:  # It may be gone, or read-only.
            for place, data in zip(places, (values.tobytes(), _checksum(values.tobytes())), strict=True):
                file.seek(place)
                file.write(data)
        return values

    def positions(self, block: int) -> int:
        rows = self.grid.block(block)
        return self.grid.edge(rows.stop) - self.grid.edge(rows.start)

    def fill(self, blocks: list[int], entropy: EntropyPass, device: torch.device) -> None:
        """Compute those of `blocks` that are missing. After each round, what is left is shared out again.

        Each file appears by a rename, and two jobs would write the same values, so no lock is needed.
        """
        rank, world = ranks.rank(), ranks.world_size()
        shares = ranks.gathered([block for block in blocks[rank::world] if not self._has(block)])
        missing = [block for share in shares for block in share]
        with ranks.progress_bar("Storing entropies", "block", len(missing)) as bar:
            while missing:
                done = ranks.gathered(self._compute(missing[rank::world], entropy, device, bar))
                missing = [block for at, block in enumerate(missing) if at // world >= done[at % world]]
                bar.update(sum(done) - done[rank])

    def _compute(
        self, blocks: list[int], entropy: EntropyPass, device: torch.device, bar: "tqdm[Any]"
    ) -> int:
        """For one round. Returns how many it has written."""
        deadline = time.monotonic() + _SECONDS_A_ROUND
        write_json(self.folder / "manifest.json", self.key | {"format_version": FORMAT_VERSION})
        values = self._rows((row for block in blocks for row in self.grid.block(block)), entropy, device)
        for done, block in enumerate(blocks, 1):
            rows = [next(values).tobytes() for _ in self.grid.block(block)]
            with atomic_file(self._file(block)) as draft:
                draft.write_bytes(b"".join([*rows, *map(_checksum, rows)]))
            bar.update()
            if time.monotonic() > deadline:
                return done
        return len(blocks)

    def _rows(self, rows: Iterator[int], entropy: EntropyPass, device: torch.device) -> Iterator[np.ndarray]:
        together = max((8192 if device.type == "cpu" else 65536) // self.grid.context, 1)
        while segments := [self.grid.segments(row) for row in islice(rows, together)]:
            batch = Batch.pack([segment for row in segments for segment in row]).to(device)
            entropies = entropy(batch).half().cpu()
            yield from (part.numpy() for part in entropies.split([sum(map(len, row)) for row in segments]))

    def _file(self, block: int) -> Path:
        return self.folder / f"{block // 1000:04d}" / f"{block}.f16"

    def _has(self, block: int) -> bool:
        file, size = self._file(block), 2 * self.positions(block)
        return file.exists() and file.stat().st_size in (size, size + 4 * len(self.grid.block(block)))


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
