"""From the composed training config to the typed config of each stage that it asks for."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from blt.errors import BLTError, require
from blt.training import launch
from blt.training.config import RunConfig
from blt.training.construction import with_inherited_model
from blt.training.patch_setup import needs_entropy_model
from blt.training.runs import Run

_KINDS_OF_STAGE = {"entropy_lm": ("byte_lm", "byte_cnn"), "blt": ("blt",)}


def stages_of(values: dict[str, Any], overrides: Sequence[str]) -> list[RunConfig]:
    """All are checked before any runs. `overrides` tells what the user set from what is a default."""
    values, typed = dict(values), {override.lstrip("+~").partition("=")[0] for override in overrides}
    entropy, both = values.pop("entropy"), values["stage"] == "both"
    _refuse_ignored_keys(values, typed)
    is_blt = values["model"].get("kind") == "blt"
    stage = ("blt" if is_blt else "baseline") if both else values["stage"]
    both = both and is_blt
    run_dir = Path(values["run_dir"] or launch.default_run_dir(stage)).expanduser()
    if both and Run(run_dir).is_started:
        # A stage's own folder, which is what a stopped run names, stands for the folder of both.
        require(
            run_dir.name in ("entropy_lm", "blt"),
            f"{run_dir} holds a run of one stage. To resume it, add its stage=…; or name another run_dir.",
        )
        run_dir = run_dir.parent
    values |= {
        "stage": stage,
        "overrides": list(overrides),
        "run_dir": run_dir / "blt" if both else run_dir,
        "cache_dir": Path(str(values["cache_dir"])).expanduser(),
        "patcher": patcher_values(values["patcher"]),
    }
    last = RunConfig.from_plain(values)
    last = with_inherited_model(last, last.model.context if "model.context" in typed else None)
    _check_kind(last)
    if not both or last.entropy_model or not needs_entropy_model(last):
        return [last]
    try:
        first = RunConfig.from_plain(
            values
            | {"stage": "entropy_lm", "run_dir": run_dir / "entropy_lm"}
            | {"model": entropy["model"], "optimizer": entropy["optimizer"]}
            | {
                "trainer": values["trainer"]
                | {key: entropy[key] for key in ("max_steps", "max_flops", "batch_bytes")}
            }
            | {"init_from": None, "latent_from": None, "recalibrate": False}
        )
        _check_kind(first)
    except BLTError as error:
        raise BLTError(f"entropy.{str(error).removeprefix('trainer: ')}") from None
    return [first, replace(last, entropy_model=str(first.run_dir))]


def _check_kind(config: RunConfig) -> None:
    kind = config.model.kind
    require(
        kind in _KINDS_OF_STAGE.get(config.stage, (kind,)),
        f"model: stage={config.stage} does not train a {kind}. Choose another model, or stage=baseline.",
    )


def patcher_values(values: dict[str, Any]) -> dict[str, Any]:
    if "_target_" not in values:
        return values
    require(values["kind"] == "custom", "patcher._target_ goes with patcher=custom.")
    options = {key: value for key, value in values.items() if key not in ("kind", "_target_", "max_length")}
    return {
        "kind": "custom",
        "target": values["_target_"],
        "max_length": values["max_length"],
        "options": options,
    }


def _refuse_ignored_keys(values: dict[str, Any], typed: set[str]) -> None:
    for key in sorted(typed):
        group = key.replace("/", ".").partition(".")[0]
        require(
            group != "entropy" or values["stage"] != "entropy_lm",
            f"{key} is for running both stages. With stage=entropy_lm, use model, optimizer and trainer.",
        )
        require(
            group != "patcher" or values["model"].get("kind") == "blt" or values["stage"] == "entropy_lm",
            f"{key} does not apply to a model of kind {values['model'].get('kind')}.",
        )
        if values["init_from"]:
            require(
                group != "model" or key == "model.context", f"{key} cannot change the model of init_from."
            )
            require(
                group not in ("patcher", "entropy_model") or values["recalibrate"],
                f"init_from keeps its model's patcher. For {key} to apply, add recalibrate=true.",
            )
