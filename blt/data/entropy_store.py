"""Caches the entropy model's output for the blocks that a run reads: one float16 file a block."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import nn

from blt import ranks
from blt.batch import Batch
from blt.data.rows import Grid
from blt.files import atomic_file, digest, write_json
from blt.models.byte_lm import ByteLM
from blt.patching.entropy import EntropyPatcher
from blt.schema import plain

FORMAT_VERSION = 1
_STORED = np.dtype("<f2")


def weights_digest(module: nn.Module) -> str:
    state = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        state.update(name.encode())
        state.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return state.hexdigest()


class EntropyStore:
    def __init__(self, cache_dir: Path, grid: Grid, patcher: EntropyPatcher) -> None:
        assert isinstance(patcher.source, ByteLM)
        self.grid = grid
        # The rule and the threshold are not here: changing them needs no new pass.
        self.key = {
            "format_version": FORMAT_VERSION,
            "data": grid.store.digest,
            "context": grid.context,
            "block_rows": grid.order.block_rows,
            "model": plain(patcher.source.config),
            "weights": weights_digest(patcher.source),
            "reset_at_newline": patcher.config.reset_at_newline,
        }
        self.folder = cache_dir.absolute() / "entropies" / digest(self.key)

    def row(self, row: int) -> np.ndarray:
        grid, block = self.grid, row // self.grid.order.block_rows
        offset = grid.edge(row) - grid.edge(grid.block(block).start)
        return np.fromfile(self._file(block), _STORED, grid.edge(row + 1) - grid.edge(row), offset=2 * offset)

    def positions(self, block: int) -> int:
        rows = self.grid.block(block)
        return self.grid.edge(rows.stop) - self.grid.edge(rows.start)

    def fill(self, blocks: list[int], patcher: EntropyPatcher, device: torch.device) -> None:
        """Compute those of `blocks` that are missing, shared among the ranks.

        Each file appears by a rename, and two jobs would write the same values, so no lock is needed.
        """
        mine = [block for block in blocks[ranks.rank() :: ranks.world_size()] if not self._has(block)]
        if mine:
            write_json(self.folder / "manifest.json", self.key)
        values = self._rows([row for block in mine for row in self.grid.block(block)], patcher, device)
        for block in ranks.progress(mine, "Storing entropies", "block"):
            with atomic_file(self._file(block)) as draft:
                draft.write_bytes(b"".join(next(values).tobytes() for _ in self.grid.block(block)))
        ranks.barrier()

    def _rows(self, rows: list[int], patcher: EntropyPatcher, device: torch.device) -> Iterator[np.ndarray]:
        together = max((8192 if device.type == "cpu" else 65536) // self.grid.context, 1)
        for start in range(0, len(rows), together):
            segments = [self.grid.segments(row) for row in rows[start : start + together]]
            batch = Batch.pack([segment for row in segments for segment in row]).to(device)
            entropies = patcher.entropies(batch).half().cpu()
            yield from (part.numpy() for part in entropies.split([sum(map(len, row)) for row in segments]))

    def _file(self, block: int) -> Path:
        return self.folder / f"{block // 1000:04d}" / f"{block}.f16"

    def _has(self, block: int) -> bool:
        file = self._file(block)
        return file.exists() and file.stat().st_size == 2 * self.positions(block)
