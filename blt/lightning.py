"""A LightningModule and a LightningDataModule for a `lightning.Trainer` of your own."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch

from blt.composing import compose
from blt.distributed.sharding import assign
from blt.errors import require
from blt.formats.folder import describe, named_as_stored
from blt.inference.language_model import LanguageModel, load
from blt.objective import Objective
from blt.request import Request
from blt.training import data_module, module
from blt.training.config import RunConfig
from blt.training.optimizer import Optimizer, prepare_weights
from blt.training.tally import Totals

__all__ = ["DataModule", "Module"]


def _config(owner: str, overrides: tuple[str, ...], keys: tuple[str, ...]) -> RunConfig:
    """Of `blt train`'s keys, each class takes those that concern it."""
    for key in Request({}, overrides).typed:
        require(
            key.startswith("-") or any(f"{key}.".startswith(f"{each}.") for each in (*keys, "experiment")),
            f"{owner} does not take {key}. It takes {', '.join(keys)}; the Trainer has the rest.",
        )
    values = compose("train", overrides).values
    del values["entropy"]
    return RunConfig.from_plain(values | {"stage": "baseline", "run_dir": "unused"})


class Module(module.Module):
    def __init__(self, lm: LanguageModel, *overrides: str, objective: Objective | None = None) -> None:
        """Trains `lm` in place. `overrides` are `optimizer`, `objective` and `seed` keys."""
        config = _config("Module", overrides, ("optimizer", "objective", "seed"))
        prepare_weights(lm.model, config.optimizer)
        objective = objective or (config.objective.build(Objective) if config.objective else Objective())
        super().__init__(lm, Optimizer(lm.model, config.optimizer), objective, config.seed)
        self.overrides = overrides

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Adds what a model folder holds, so that `blt.load` opens the file. The weights are not written twice."""
        lm, totals = self.lm, self.tally.read()
        patch_size = totals.patch_size or lm.patch_size
        checkpoint["blt_model"] = describe(lm.model, lm.patcher, patch_size)
        checkpoint["blt_tensors"] = named_as_stored(self.trained_tensors(), lm.patcher)
        checkpoint["blt_training"] = {"overrides": list(self.overrides), "totals": dict(vars(totals))}

    def on_fit_end(self) -> None:
        """Leaves `lm` with the averaged weights, if they are averaged."""
        assign(self.model, self.optimizer.averages().items() if self.global_step else ())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.tally.totals = Totals(**checkpoint["blt_training"]["totals"])

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path,
        map_location: str | torch.device = "cpu",
        *,
        trust_code: bool = False,
    ) -> Self:
        """With the model, the patcher and the keys that the checkpoint was trained with."""
        lm = load(checkpoint_path, device=map_location, trust_code=trust_code)
        saved = torch.load(checkpoint_path, "cpu", weights_only=True, mmap=True)["blt_training"]["overrides"]
        # These may name code, or files that do.
        return cls(
            lm,
            *(
                each
                for each in saved
                if trust_code or (each.lstrip("+").startswith(("optimizer", "seed")) and "$" not in each)
            ),
        )


class DataModule(data_module.DataModule):
    def __init__(self, lm: LanguageModel, *overrides: str) -> None:
        """Rows of `lm`'s context. `overrides` are `data` keys, and those that size a batch and validation."""
        sizes = ("batch_bytes", "micro_batch_bytes", "valid_bytes", "workers")
        config = _config(
            "DataModule", overrides, ("data", "seed", "cache_dir", *(f"trainer.{key}" for key in sizes))
        )
        super().__init__(replace(config, model=lm.model.config, cache_dir=config.cache_dir.expanduser()))
