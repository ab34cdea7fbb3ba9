"""Checkpoints for resuming. Each rank writes its own shards, and any number of ranks can read them."""

import shutil
import warnings
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

from blt import ranks
from blt.errors import BLTError, first_line
from blt.files import check_version, read_json, write_json
from blt.training.optimizer import Optimizer

FORMAT_VERSION = 1


class Checkpoints:
    def __init__(self, run_folder: Path, model: nn.Module, optimizer: Optimizer, keep: int) -> None:
        self.folder, self.model, self.optimizer, self.keep = (
            run_folder / "checkpoints",
            model,
            optimizer,
            keep,
        )

    def save(self, step: int, totals: dict[str, float]) -> Path:
        """The folder takes its name only once every rank's part is on disk."""
        draft, target = self.folder / ".partial", self.folder / f"step_{step:08d}.ckpt"
        ranks.on_first(lambda: shutil.rmtree(draft, ignore_errors=True))
        self._transfer(dcp.save, draft)

        def publish() -> None:
            write_json(
                draft / "progress.json", {"format_version": FORMAT_VERSION, "step": step, "totals": totals}
            )
            draft.rename(target)
            for old in self._saved()[: -self.keep]:
                shutil.rmtree(old.rename(draft))

        ranks.on_first(publish)
        return target

    def restore_newest(self) -> dict[str, Any] | None:
        """Load weights and optimizer state in place. Returns the step and totals, if there is a checkpoint."""
        saved = ranks.on_first(self._saved)
        if not saved:
            return None
        progress = read_json(saved[-1] / "progress.json")
        check_version(progress, FORMAT_VERSION, saved[-1])
        try:
            self._transfer(dcp.load, saved[-1])
        except OSError as error:
            raise BLTError(f"{error}\nDelete it to resume from the one before.") from None
        return progress

    def _saved(self) -> list[Path]:
        return sorted(self.folder.glob("step_*.ckpt"))

    def _transfer(self, move: Any, folder: Path) -> None:
        state: dict[str, Tensor] = self.model.state_dict(prefix="model.")
        state |= {f"optimizer.{name}": value for name, value in self.optimizer.named_state()}
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                move(state, checkpoint_id=folder)
        except dcp.CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            raise OSError(f"Cannot {move.__name__} the checkpoint {folder}: {first_line(cause)}") from None
