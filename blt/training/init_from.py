"""What `init_from=` gives a run: a model's config, with the changes that the command asks for, and its patcher."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import reduce
from typing import Any

from blt.config import Request
from blt.config.plugins import (
    TARGET,
    TRUSTED_TARGETS,
    import_class,
    targets_in,
)
from blt.config.schema import flatten, plain
from blt.errors import require
from blt.formats.load import open_model
from blt.formats.paths import locate, run_folder_of
from blt.models.base import ModelConfig
from blt.models.build import parse_model
from blt.patching.base import PatcherConfig
from blt.patching.kinds import PATCHER_KINDS, parse_patcher
from blt.training.config import RunConfig
from blt.training.run_folder import Run, own_run


@dataclass(frozen=True)
class Start:
    model: ModelConfig
    changes: Mapping[str, Any]  # Of the stored model's keys.
    patcher: PatcherConfig | None
    seed: int | None
    resized: PatcherConfig | None  # Its patcher at the size that the command asks for, if that is possible.
    takes_patcher: bool  # Whether the command's patcher can replace its own.


def start_of(request: Request) -> Start:
    name, trusted = request.values["init_from"], request.values["trust_code"]
    if begun := own_run(request.values["run_dir"], "init_from", name):
        known = {*targets_in(request.values), *TRUSTED_TARGETS}
        trusted = trusted or {*targets_in(begun.record["config"]["model"])} <= known
    stored = open_model(begun.folder if begun else name, trusted)
    model, changes = stored.config, _model_changes(request)
    if not begun and (run := Run(run_folder_of(locate(name)))).is_started:
        model = replace(model, provenance=run.provenance(model.provenance))
    if changes:
        values = plain(model)
        if TARGET in changes:  # The new class may lack some of the old one's fields.
            known = {field.name for field in fields(import_class(changes[TARGET], ModelConfig))}  # type: ignore[type-abstract]
            values = {key: value for key, value in values.items() if key in known}
        model = parse_model(reduce(_with_key, changes.items(), values))
        require(
            model.required_patcher() == stored.config.required_patcher(),
            f"These model keys change how text is cut, and {name} has learnt its own way. Leave them out.",
        )
    seed = stored.seed if vars(stored.skeleton())["build_seed"] is not None else None
    if begun:
        seed = begun.record["config"].get("inherited_seed")
    kept, asked = stored.patcher[0].config if stored.patcher else None, request.values["patcher"] or {}
    if (
        adds := request.values["recalibrate"]
        and PATCHER_KINDS.get(asked.get("kind", ""), PatcherConfig).adds_layers
    ):
        model = parse_patcher(asked).model_for(model)
    # A run's own config.yaml says recalibrate if it had a size of its own.
    is_sized = "patcher.patch_size" in request.typed | request.in_own_files or (
        request.values["recalibrate"] and kept and kept.kind == asked.get("kind")
    )
    resized = kept.with_patch_size(asked.get("patch_size")) if kept and is_sized else None
    return Start(
        model, changes, kept, seed, resized, takes_patcher=adds or not asked or model.takes_any_patcher
    )


def _model_changes(request: Request) -> dict[str, Any]:
    """The model keys that the command asks for. Those of a preset do not count, but for its context."""
    keys = request.typed | request.implied | ({"model.context"} & request.in_files)
    own = {key for key in request.in_own_files if key.startswith("model.")}
    if "model" in keys or f"model.{TARGET}" in own:
        require(own, "A model= preset cannot replace the model of init_from. Change its keys one by one.")
        keys |= own
    prefixes = tuple(f"{key}." for key in keys - {"model"})
    return {
        key: value for key, value in flatten(request.values["model"]) if f"model.{key}.".startswith(prefixes)
    }


def _with_key(values: Any, change: tuple[str, Any]) -> dict[str, Any]:
    (first, _, rest), values = change[0].partition("."), values if isinstance(values, dict) else {}
    return {**values, first: _with_key(values.get(first), (rest, change[1])) if rest else change[1]}


def with_start(config: RunConfig, start: Start) -> RunConfig:
    model = start.model
    if start.resized:
        return replace(
            config, model=model, patcher=start.resized, recalibrate=True, inherited_seed=start.seed
        )
    require(
        not config.recalibrate or start.takes_patcher,
        "recalibrate applies to a BLT only. If it has an entropy head, add patcher=entropy_head.",
    )
    patcher = config.patcher if config.recalibrate else start.patcher
    require(
        patcher or not model.needs_patches,
        f"This model needs a patcher, and {config.init_from} has none. Add recalibrate=true.",
    )
    return replace(
        config, model=model, patcher=patcher if model.needs_patches else None, inherited_seed=start.seed
    )
