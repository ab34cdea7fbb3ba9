"""A LightningModule and a LightningDataModule for a `lightning.Trainer` of your own."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch

from blt.compose import compose
from blt.config import Request
from blt.config.plugins import TRUSTED_TARGETS, Plugin, targets_in
from blt.config.schema import parse, plain
from blt.distributed.sharding import assign
from blt.errors import require
from blt.inference.language_model import LanguageModel, load
from blt.nn.int8 import is_int8
from blt.objective import Objective
from blt.training import data_module, module
from blt.training.callbacks.widest_products import WidestProducts
from blt.training.config import OptimizerConfig, RunConfig, auto_rate
from blt.training.corpora import as_trained_on
from blt.training.optimizer import Optimizer, prepare_weights

__all__ = ["DataModule", "Module"]


def _config(owner: str, overrides: tuple[str, ...], keys: tuple[str, ...], lm: LanguageModel) -> RunConfig:
    """Of `blt train`'s keys, each class takes those that concern it."""
    for key in Request({}, overrides).typed:
        require(
            key.startswith("-") or any(f"{key}.".startswith(f"{each}.") for each in (*keys, "experiment")),
            f"{owner} does not take {key}. It takes {', '.join(keys)}; the Trainer has the rest.",
        )
    values = compose("train", overrides).values
    del values["entropy"]
    if values["optimizer"]["lr"] == "auto":
        values["optimizer"]["lr"] = auto_rate(lm.model.config, values["optimizer"]["base_width"])
    if scale := lm.model.config.provenance.latent_lr_scale:
        values["optimizer"]["lr_scale"]["latent"] = values["optimizer"]["lr_scale"].get("latent") or scale
    return RunConfig.from_plain(values | {"stage": "baseline", "run_dir": "unused", "schedule": {}})


class Module(module.Module):
    _named_objective: Plugin | None = None
    # The name of the one that it was trained with, if that could not be built.
    _lost_objective: str | None = None

    def __init__(self, lm: LanguageModel, *overrides: str, objective: Objective | None = None) -> None:
        """Trains `lm` in place. `overrides` are `optimizer`, `objective` and `seed` keys."""
        config = _config("Module", overrides, ("optimizer", "objective", "seed"), lm)
        self._named_objective = None if objective else config.objective
        objective = objective or (config.objective.build(Objective) if config.objective else Objective())
        self._set_up(lm, config.optimizer, objective, config.seed)

    def _set_up(self, lm: LanguageModel, optimizer: OptimizerConfig, objective: Objective, seed: int) -> None:
        require(not is_int8(lm.model), "A model in int8 cannot be trained. Load it in float32.")
        prepare_weights(lm.model, optimizer, seed)
        super().__init__(lm, Optimizer(lm.model, optimizer), objective, seed)

    def configure_callbacks(self) -> WidestProducts:
        return WidestProducts()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["blt_objective"] = type(self.objective).__name__
        settings = {"optimizer": self.optimizer.config, "seed": self.seed, "objective": self._named_objective}
        checkpoint["blt_settings"] = plain(settings)

    def on_fit_start(self) -> None:
        require(
            not self._lost_objective,
            f"This module was trained with {self._lost_objective}. To train on, give load_from_checkpoint an objective=.",
        )
        super().on_fit_start()

    def on_fit_end(self) -> None:
        """Leaves `lm` with the averaged weights, if they are averaged."""
        assign(self.model, self.optimizer.averages().items() if self.global_step else ())

    def teardown(self, stage: str) -> None:
        self._move_patcher_and_objective()  # Lightning has taken the model off its device.

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path,
        map_location: str | torch.device = "cpu",
        *,
        objective: Objective | None = None,
        trust_code: bool = False,
    ) -> Self:
        """With the model, the patcher, the objective and the optimizer's settings that the checkpoint was trained with."""
        lm = load(checkpoint_path, device=map_location, trust_code=trust_code)
        saved = torch.load(checkpoint_path, "cpu", weights_only=True, mmap=True)
        require("blt_settings" in saved, f"{checkpoint_path} is from blt.train. Use Module(blt.load(path)).")
        loaded, settings = cls.__new__(cls), saved["blt_settings"]
        named = settings.get("objective")
        if objective is None and named and (trust_code or {*targets_in(named)} <= TRUSTED_TARGETS):
            vars(loaded)["_named_objective"] = plugin = Plugin.of(named)
            objective = plugin.build(Objective)
        if objective is None and saved["blt_objective"] != Objective.__name__:
            vars(loaded)["_lost_objective"] = saved["blt_objective"]
        loaded._set_up(
            lm, parse(OptimizerConfig, settings["optimizer"]), objective or Objective(), settings["seed"]
        )
        return loaded


class DataModule(data_module.DataModule):
    def __init__(self, lm: LanguageModel, *overrides: str) -> None:
        """Rows of `lm`'s context. `overrides` are `data` keys, and those that size a batch and validation."""
        sizes = ("batch_bytes", "micro_batch_bytes", "valid_bytes", "workers")
        config = _config(
            "DataModule", overrides, ("data", "seed", "cache_dir", *(f"trainer.{key}" for key in sizes)), lm
        )
        super().__init__(replace(config, model=lm.model.config, cache_dir=config.cache_dir.expanduser()))
        lm.model.config = as_trained_on(lm.model.config, config.data, self.corpora)
