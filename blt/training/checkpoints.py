"""Checkpoints for resuming. Each rank writes its own shards, and any number of ranks can read them."""

import shutil
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

from blt.distributed import ranks
from blt.errors import BLTError, first_line
from blt.files import check_version, flush_to_disk, read_json, write_json
from blt.training.optimizer import Optimizer

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Progress:
    step: int = 0
    totals: dict[str, float] = field(default_factory=dict)
    stopped_early: bool = False  # By a callback, so that only the final model is left to write.
    callbacks: dict[str, Any] = field(default_factory=dict)  # Their states, by state_key.


@dataclass(frozen=True)
class Checkpoints:
    folder: Path
    model: nn.Module
    optimizer: Optimizer
    keep: int

    def save(self, progress: Progress) -> None:
        """The folder takes its name only once every rank's part is on disk."""
        draft, target = self.folder / ".partial", self.folder / f"step_{progress.step:08d}.ckpt"
        ranks.on_first(lambda: shutil.rmtree(draft, ignore_errors=True))
        self._transfer(dcp.save, draft)

        def publish() -> None:
            values: dict[str, Any] = vars(progress) | {"format_version": FORMAT_VERSION}
            if states := values.pop("callbacks"):
                _save_callback_states(states, draft / "callbacks.pt")
            write_json(draft / "progress.json", values)
            draft.rename(target)
            for old in self._saved()[: -self.keep]:
                shutil.rmtree(old.rename(draft))

        ranks.on_first(publish)

    def restore_newest(self) -> Progress | None:
        """Load weights and optimizer state in place, if there is a checkpoint."""
        saved = ranks.on_first(self._saved)
        if not saved:
            return None
        values, states = read_json(saved[-1] / "progress.json"), saved[-1] / "callbacks.pt"
        check_version(values, FORMAT_VERSION, saved[-1])
        try:
            self._transfer(dcp.load, saved[-1])
        except OSError as error:
            raise BLTError(f"{error}\nDelete it to resume from the one before.") from None
        callbacks = torch.load(states, "cpu", weights_only=True) if states.exists() else {}
        return Progress(values["step"], values["totals"], values.get("stopped_early", False), callbacks)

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


def _save_callback_states(states: dict[str, Any], file: Path) -> None:
    torch.save(states, file)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file):
        raise BLTError(
            f"A callback's state_dict holds a {unsafe[0]}, which a resume would not load. "
            "Keep it to numbers, strings, tensors, lists and dicts."
        )
    flush_to_disk(file)
