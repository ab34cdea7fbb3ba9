"""The configs that Hydra knows and that are not files.

A default stands once, on its dataclass. `NAME_defaults` lists such a class's fields, and YAML presets build on it.
"""

import sys
from collections.abc import Sequence
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from blt.data.config import DataConfig
from blt.distributed.hardware import Hardware
from blt.inference.sampling import Sampling
from blt.models.kinds import MODEL_KINDS
from blt.patching.kinds import PATCHER_KINDS
from blt.schema import default_of, plain
from blt.training.config import LoggerConfig, OptimizerConfig, RunConfig, TrainerConfig
from blt.training.naming import default_run_dir
from blt.training.planning.job import Device, Network

# Inside the package when installed from a wheel, and beside it in a clone.
CONFIGS = next(path for parent in Path(__file__).parents[:2] if (path := parent / "configs").is_dir())


def defaults_of(cls: Any, leave_out: Sequence[str] = ()) -> dict[str, Any]:
    """A field with no default is Hydra's ???, which a preset must fill."""
    values: dict[str, Any] = {}
    for field in fields(cls):
        default = default_of(field)
        if is_dataclass(field.type) and default is MISSING:
            values[field.name] = defaults_of(field.type)
        else:
            values[field.name] = "???" if default is MISSING else plain(default)
    return {key: value for key, value in values.items() if key not in leave_out}


@cache
def generated() -> dict[str, dict[str, Any]]:
    classes = {
        "data": DataConfig,
        "optimizer": OptimizerConfig,
        "trainer": TrainerConfig,
        "hardware": Hardware,
    }
    classes |= {"logger": LoggerConfig, "gpu": Device, "network": Network, **MODEL_KINDS, **PATCHER_KINDS}
    # A model gets these from what it is loaded from, trained on or patched by.
    derived = ["chat_template", "special_ids", "has_router", "target_patch_size"]
    derived += ["provenance", "positions", "export_settings"]
    nodes = {name: defaults_of(cls, derived) for name, cls in classes.items()}
    nodes["sampling"] = defaults_of(Sampling, leave_out=["stop"])
    groups = ("stage", "data", "model", "patcher", "optimizer", "trainer", "logger")
    nodes["run"] = defaults_of(RunConfig, leave_out=[*groups, "inherited_seed", "sweep_dir", "overrides"])
    return {f"{name}_defaults": node for name, node in nodes.items()}


@cache
def _register_once() -> None:
    for name, node in generated().items():
        ConfigStore.instance().store(name, node)
    OmegaConf.register_new_resolver(
        "sweep_dir",
        lambda named: named or str(default_run_dir("sweep", sys.argv[1:])),
        use_cache=True,
        replace=True,
    )
    # For studies that tie one size to another.
    OmegaConf.register_new_resolver("times", lambda a, b: round(a * b), replace=True)
    OmegaConf.register_new_resolver("minus", lambda a, b: a - b, replace=True)


def register_presets(folders: Sequence[Path]) -> None:
    """Each model and optimizer in these config folders also serves as `entropy.model` or `entropy.optimizer`."""
    _register_once()
    for group in ("model", "optimizer"):
        for name in {file.stem for folder in folders for file in folder.glob(f"{group}/*.yaml")} - {
            "stage_one"
        }:
            _register_for_stage_one(group, name)


@cache
def _register_for_stage_one(group: str, name: str) -> None:
    ConfigStore.instance().store(name, {"defaults": [f"/{group}/{name}@_here_"]}, group=f"entropy/{group}")
