"""Streams a dataset from the hub, or from a local dataset folder, through `datasets`."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from blt.data.config import Source
from blt.data.discovery import file_identity, find_files
from blt.data.records import Record, RowReader
from blt.errors import BLTError, first_line


def hub_version(source: Source) -> object:
    """Changes whenever the dataset does: its commit, or for a local folder its files."""
    assert source.hub
    if Path(source.hub).is_dir():
        return [file_identity(file) for file in find_files(source.hub)]
    if len(source.hub_revision or "") == 40:  # A commit hash needs no lookup, so its store works offline.
        return source.hub_revision
    from huggingface_hub import HfApi

    try:
        return HfApi().dataset_info(source.hub, revision=source.hub_revision).sha
    except Exception as error:  # Whatever the HTTP client raises.
        raise BLTError(
            f"Cannot look up the dataset {source.hub}: {first_line(error)}\n"
            "Check its name. To use a prepared store offline, set data.hub_revision to its commit hash."
        ) from None


class HubStream:
    """A split's records, from where an earlier stream's `state()` left off."""

    def __init__(self, source: Source, split: str, version: object, state: dict[str, Any] | None) -> None:
        # Otherwise even a local folder is reported to a download counter.
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        import datasets

        self.name = f"{source.hub} ({split})"
        self.rows = RowReader(source, self.name, "row")
        self.number = state["rows"] if state else 0
        revision = version if isinstance(version, str) else None
        try:
            self.dataset = datasets.load_dataset(
                source.hub, source.hub_config, split=split, revision=revision, streaming=True
            )
        except Exception as error:  # The library has no common base class.
            raise BLTError(f"Cannot open the dataset {self.name}: {first_line(error)}") from None
        if state:
            self.dataset.load_state_dict(state["dataset"])

    def records(self) -> Iterator[Record]:
        try:
            for row in self.dataset:
                self.number += 1
                yield self.rows.record(row, self.number)
        except BLTError:
            raise
        except Exception as error:
            raise BLTError(
                f"Reading {self.name} failed after row {self.number}: {first_line(error)}\n"
                "Run the command again to carry on from the last finished shard."
            ) from None

    def state(self) -> dict[str, Any]:
        return {"rows": self.number, "dataset": self.dataset.state_dict()}
