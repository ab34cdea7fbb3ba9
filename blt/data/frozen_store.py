"""Caches what a model's frozen part makes of each row, such as a converted model's teacher.

A row has one compressed file, named by the row's content. So whatever changes a row, it never gets another's values.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from backports import zstd
from safetensors.torch import load, save
from torch import Tensor

from blt.batch import Segment
from blt.distributed import ranks
from blt.io.files import atomic_file, digest, write_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
TYPICAL_SIZE = 300  # Bytes for each byte of text, as measured with SmolLM2-135M on English.
_ROWS_A_ROUND = 16  # For each rank. The ranks meet after each, so that none waits long enough to time out.

Row = Sequence[Segment]


class FrozenStore:
    def __init__(self, cache_dir: Path, key: Mapping[str, Any]) -> None:
        """`key` holds all else that the values depend on."""
        self.key = {"format_version": FORMAT_VERSION, **key}
        self.folder = cache_dir.absolute() / "frozen" / digest(self.key)

    def values(self, row: Row) -> dict[str, Tensor] | None:
        """None if its file is gone or damaged. The step then runs the whole model, and the next start stores it again."""
        file = self._file(row)
        try:
            return load(zstd.decompress(file.read_bytes()))
        except FileNotFoundError:
            return None
        except (zstd.ZstdError, EOFError):
            log.error(f"Warning: {file} is damaged, so its row is computed again.")
            with suppress(OSError):
                file.unlink()
            return None

    def fill(
        self,
        numbers: Sequence[int],
        row_of: Callable[[int], Row],
        compute: Callable[[Row], Mapping[str, Tensor]],
    ) -> None:
        """Those that are missing. Each file appears by a rename, so a stopped job loses at most one."""
        missing = ranks.on_first(lambda: [each for each in numbers if not self._file(row_of(each)).exists()])
        world, size = ranks.world_size(), _ROWS_A_ROUND * ranks.world_size()
        if missing:
            ranks.on_first(lambda: write_json(self.folder / "manifest.json", self.key))
            log.info(
                f"Running the frozen part over {len(missing):,} of {len(numbers):,} rows, into {self.folder}"
            )
        with ranks.progress_bar("Storing its outputs", "row", len(missing)) as bar:
            for start in range(0, len(missing), size):
                for row in map(row_of, missing[start : start + size][ranks.rank() :: world]):
                    data = save({name: value.cpu().contiguous() for name, value in compute(row).items()})
                    with atomic_file(self._file(row)) as draft:
                        draft.write_bytes(
                            zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1})
                        )
                    bar.update(min(world, len(missing) - bar.n))
                ranks.barrier()

    def _file(self, row: Row) -> Path:
        name = digest([(each.ids.tolist(), each.unscored, each.gaps) for each in row])
        return self.folder / name[:2] / f"{name}.safetensors.zst"
