"""From a command's keys to a complete config for each of its stages, with what `init_from` or `continue_from` brings."""

import logging
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from functools import reduce
from pathlib import Path
from typing import Any

from blt.config import Request
from blt.config.plugins import (
    HEAD_LOSS,
    LABEL_HEAD,
    TARGET,
    TRUSTED_TARGETS,
    Plugin,
    import_class,
    targets_in,
)
from blt.config.schema import flatten, plain
from blt.distributed.launch import Hardware
from blt.errors import BLTError, require
from blt.formats.llama import Llama
from blt.formats.load import open_model
from blt.formats.paths import locate, run_folder_of
from blt.models.base import ModelConfig, Provenance
from blt.models.build import parse_model
from blt.patching.base import PatcherConfig
from blt.patching.kinds import PATCHER_KINDS, parse_patcher
from blt.training.config import SMALL_WIDTH, RunConfig, auto_rate, width_of
from blt.training.continue_from import check_can_continue, origin
from blt.training.entropy_model import needs_entropy_model
from blt.training.run_folder import Run, default_run_dir, own_run

log = logging.getLogger(__name__)


_LLAMA_LR_SCALE = 0.1
_FINE_TUNING_RATE = 1e-4
_OF_THE_LAST_STAGE = {
    **dict.fromkeys(("init_from", "latent_from", "objective")),
    **{"recalibrate": False, "callbacks": {}, "loggers": {}, "watch": {}, "schedule": {}},
}
_INHERITED = (
    "seed",
    "data",
    "model",
    "patcher",
    "optimizer",
    "trainer",
    "schedule",
    "objective",
    "entropies",
    "smoke",
)
_OF_THE_MACHINE = {field.name for field in fields(Hardware)} | {"progress_bar"}


def stages_of(request: Request, also_used: Sequence[str] = ()) -> list[RunConfig]:
    """All are checked before any runs. Keys that have no effect, but for `also_used`, get a warning."""
    command = _as_written(request)
    if "entropy" not in request.values:
        request = _repeating_a_run(request)
    if request.values.get("continue_from"):
        request = with_inherited_values(request)
    values = _with_the_typed_length(request)
    entropy, asked = values.pop("entropy"), values["stage"]
    if asked == "entropy_lm" and not values.get("continue_from"):
        values |= _as_in_a_run_of_both(request)
        if entropy and not any(key.startswith("schedule") for key in request.typed):
            values["schedule"] = {}
    values |= {"overrides": request.overrides, "cache_dir": Path(str(values["cache_dir"])).expanduser()}
    start = _start(request) if values["init_from"] else None
    left_out = set[str]()
    if start and start.changes:
        left_out = {f"model.{key}" for key, _ in flatten(values["model"]) if key not in start.changes}
        values["model"] = plain(start.model)
    last = RunConfig.from_plain(values | {"stage": "baseline" if asked == "both" else asked, "run_dir": "."})
    _refuse_contradictions(request, last, bool(start and start.resized))
    written, last = last, _with_latent_rate(_from_start(last, start) if start else _with_its_parts(last))
    last = last if asked == "entropy_lm" else _with_its_head(last)
    stage: Any = last.model.stage if asked == "both" else asked
    both = asked == "both" and stage == "blt"
    run_dir = _run_dir(values["run_dir"] or default_run_dir(stage, command), both)
    last = replace(last, stage=stage, run_dir=run_dir / "blt" if both else run_dir)
    last = _with_its_rate(last, request) if values["optimizer"]["lr"] == "auto" else last
    _check_model_suits_stage(last)
    _check_schedule(last)
    last = replace(last, entropies="live") if last.schedule.context else last
    require(
        not last.store_frozen or last.model.frozen_flops_per_byte(1),
        "experiment=convert and store_frozen are for a converted model. Run blt convert, and name its folder as init_from.",
    )
    if last.continue_from:
        check_can_continue(last)

    trains_entropy_model = both and not last.entropy_model and needs_entropy_model(last)
    unused = last.unused_keys() | _overruled_keys(written, last)
    unused |= dict.fromkeys(left_out, "init_from decides it")
    if not trains_entropy_model and asked != "entropy_lm":
        own = {f"entropy.{key}" for key in entropy} - set(also_used)
        unused |= dict.fromkeys(sorted(own), "this command does not train an entropy model")
    request.warn_of_unused(unused)
    if not trains_entropy_model:
        return [last]
    first = _entropy_stage(values | {"run_dir": run_dir / "entropy_lm"}, entropy)
    first = _with_its_rate(first, request) if entropy["optimizer"]["lr"] == "auto" else first
    # The code in an entropy model of this very command is the user's own.
    trusted = last.trust_code or any(targets_in(plain(first.model)))
    return [first, replace(last, entropy_model=str(first.run_dir), trust_code=trusted)]


def _with_the_typed_length(request: Request) -> dict[str, Any]:
    """A length on the command line replaces a number of passes that a file gives."""
    values, typed = dict(request.values), request.typed
    if typed & {"trainer.max_steps", "trainer.max_flops"} and "trainer.max_passes" not in typed:
        values["trainer"] = values["trainer"] | {"max_passes": None}
    return values


def _with_its_rate(config: RunConfig, request: Request) -> RunConfig:
    """What `auto` is, now that the model and the folder are known. A run that has begun keeps what it has."""
    rates: dict[str, Any] = {"lr": auto_rate(config.model, config.optimizer.base_width)}
    if config.init_from and width_of(config.model) > SMALL_WIDTH:
        rates = {"lr": _FINE_TUNING_RATE} | (
            {} if request.sets("optimizer.embedding_lr_scale") else {"embedding_lr_scale": 1.0}
        )
    if (run := Run(config.run_dir)).is_started:
        rates = {key: run.record["config"]["optimizer"][key] for key in rates}
    return replace(config, optimizer=replace(config.optimizer, **rates))


def _entropy_stage(values: dict[str, Any], entropy: dict[str, Any]) -> RunConfig:
    lengths = {key: entropy.get(key) for key in ("max_steps", "max_flops", "max_passes", "batch_bytes")}
    own = {
        "model": entropy["model"],
        "optimizer": entropy["optimizer"],
        "trainer": values["trainer"] | lengths,
    }
    try:
        first = RunConfig.from_plain(values | _OF_THE_LAST_STAGE | own | {"stage": "entropy_lm"})
        _check_model_suits_stage(first)
    except BLTError as error:
        raise BLTError(f"entropy.{str(error).removeprefix('trainer: ')}") from None
    return first


def _as_in_a_run_of_both(request: Request) -> dict[str, Any]:
    """Where an experiment shapes `entropy.model`, its `model` and `optimizer` are those of stage 2."""
    if not any(key.startswith("entropy.model.") for key in request.in_files):
        return {}
    groups = {}
    for group in {"model", "optimizer"} - request.typed:
        typed = {key.split(".")[1] for key in request.typed if key.startswith(f"{group}.")}
        own = {key: value for key, value in request.values[group].items() if key in typed}
        groups[group] = request.values["entropy"][group] | own
    return groups


def _repeating_a_run(request: Request) -> Request:
    """The config is a run's own config.yaml, which describes one stage in full."""
    values: dict[str, Any] = {**request.values, "entropy": {}}
    if "run_dir" not in request.typed and Run(Path(values.get("run_dir") or ".")).is_finished:
        values["run_dir"] = None
    return replace(
        request,
        values=values,
        in_own_files=frozenset(),
        implied=frozenset(dict(flatten(values["model"], "model."))),
    )


def _as_written(request: Request) -> object:
    """What tells this command from others: its arguments, and what the user's own config files say."""
    own = {key: value for key, value in flatten(request.values) if key in request.in_own_files}
    return request.overrides, own


def _run_dir(named: str | Path, both: bool) -> Path:
    folder = Path(named).expanduser()
    if not (both and Run(folder).is_started):
        return folder
    # A stopped run names its stage's folder, which lies in the folder of both stages.
    require(
        folder.name in ("entropy_lm", "blt"),
        f"{folder} holds a run of one stage. To resume it, add its stage=…; or name another run_dir.",
    )
    return folder.parent


@dataclass(frozen=True)
class _Start:
    """What `init_from` gives a run."""

    model: ModelConfig
    changes: Mapping[str, Any]  # Of the stored model's keys.
    patcher: PatcherConfig | None
    seed: int | None
    resized: PatcherConfig | None  # Its patcher at the size that the command asks for, if that is possible.
    takes_patcher: bool  # Whether the command's patcher can replace its own.


def _start(request: Request) -> _Start:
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
    return _Start(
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


def _from_start(config: RunConfig, start: _Start) -> RunConfig:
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


def _with_its_parts(config: RunConfig) -> RunConfig:
    """With the shapes and the patcher that `latent_from` or the model itself dictates."""
    model = config.model.resolved()
    if config.latent_from:
        model = model.with_latent(Llama.open(config.latent_from).config)
        scale = config.optimizer.lr_scale.get("latent") or _LLAMA_LR_SCALE
        model = replace(model, provenance=Provenance(latent_lr_scale=scale))
    required = model.required_patcher()
    # A run that is continued has its patcher's other settings.
    own = plain(config.patcher) if required and config.continue_from and config.patcher else {}
    return replace(config, model=model, patcher=parse_patcher(own | required) if required else config.patcher)


def _with_its_head(config: RunConfig) -> RunConfig:
    """Labels bring their head. Without them, that of `init_from` is left out."""
    head, has_labels = (
        config.model.task_head,
        any(each.label_column for each in config.data.named_sources().values()),
    )
    require(
        config.objective or not has_labels, "data.label_column needs objective=classify or objective=tag."
    )
    if has_labels or (head and head.target == LABEL_HEAD):
        head = (head or Plugin(LABEL_HEAD)) if has_labels else None
    require(
        head or not (config.objective and config.objective.target == HEAD_LOSS),
        "This objective needs labels. Name their column with data.label_column.",
    )
    return replace(config, model=replace(config.model, task_head=head))


def _with_latent_rate(config: RunConfig) -> RunConfig:
    """A latent transformer that came from another model keeps its low rate in every later run."""
    scales, own = config.optimizer.lr_scale, config.model.provenance.latent_lr_scale
    if own is None or scales.get("latent"):
        return config
    return replace(config, optimizer=replace(config.optimizer, lr_scale=scales | {"latent": own}))


def _overruled_keys(written: RunConfig, final: RunConfig) -> dict[str, str]:
    before, after = (
        dict(flatten({"model": plain(each.model), "patcher": plain(each.patcher)}))
        for each in (written, final)
    )
    source = "init_from" if final.init_from else "latent_from" if final.latent_from else "the model"
    return {key: f"{source} decides it" for key, value in before.items() if after.get(key) != value}


def _check_model_suits_stage(config: RunConfig) -> None:
    model = config.model
    suits = {"entropy_lm": not model.needs_patches, "blt": model.stage == "blt", "baseline": True}
    require(
        suits[config.stage],
        f"model: stage={config.stage} does not train a {model.kind}. Choose another model, or stage=baseline.",
    )


def _check_schedule(config: RunConfig) -> None:
    schedule, model = config.schedule, config.model
    if not (config.trainer.max_flops or config.trainer.max_passes):
        schedule.check_ends_within(config.trainer.max_steps)
    for name, key, own in (
        ("batch_bytes", "trainer.batch_bytes", config.trainer.batch_bytes),
        ("context", "model.context", model.context),
    ):
        require(
            all(value <= own for _, value in getattr(schedule, name)),
            f"schedule.{name} cannot exceed {key}, which is {own:,}. Raise that.",
        )
    if sizes := config.by_step.patch_sizes:
        is_own = any(model.patch_targets[:1])
        require(
            is_own or (model.takes_any_patcher and config.patcher and config.patcher.resized(sizes[0])),
            "schedule.patch_size needs patches whose size can be chosen: by entropy, stride, spaces or a router.",
        )
        require(sizes[0] > 1 or not is_own, "schedule.patch_size must stay at 1.25 or more for this model.")


def _refuse_contradictions(request: Request, config: RunConfig, is_resized: bool) -> None:
    is_stage_one = config.stage == "entropy_lm"
    for key in sorted(request.typed):
        group = key.partition(".")[0]
        require(
            group != "entropy" or not is_stage_one,
            f"{key} is for running both stages. With stage=entropy_lm, use model, optimizer and trainer.",
        )
        require(
            group != "patcher" or config.model.stage == "blt" or is_stage_one,
            f"{key} does not apply to a model of kind {config.model.kind}.",
        )
        if config.init_from and not (is_resized and key == "patcher.patch_size"):
            require(
                group not in ("patcher", "entropy_model") or config.recalibrate,
                f"init_from keeps its model's patcher. For {key} to apply, add recalibrate=true.",
            )


def with_inherited_values(request: Request) -> Request:
    """What the command does not set is as in the run that it continues, but for the hardware."""
    values = dict(request.values)
    run = origin(values["continue_from"], values["run_dir"])
    recorded = run.config_from_here()
    recorded["trainer"] = {
        key: value for key, value in recorded["trainer"].items() if key not in _OF_THE_MACHINE
    }
    if any(request.sets(f"trainer.{key}") for key in ("max_steps", "max_flops", "max_passes")):
        recorded["trainer"] |= {"max_flops": None, "max_passes": None}
    for key in _INHERITED:
        is_chosen = key in request.typed and key != "trainer"
        if not (is_chosen or request.sets(f"{key}._target_")) and recorded.get(key) is not None:
            values[key] = _overlaid(recorded[key], request.values[key], key, request)
    if recorded["patcher"] is None and not {"model", "patcher"} & request.typed:
        values["patcher"] = None  # Or the default one would take the place of a model's router.
    values["inherited_seed"] = recorded.get("inherited_seed")
    values["trainer"] = request.values["trainer"] | values["trainer"]
    trusted = {*targets_in(request.values), *TRUSTED_TARGETS}
    code = {*targets_in(values), (values["patcher"] or {}).get("target")} - trusted - {None}
    require(
        values["trust_code"] or not code,
        f"{run.folder} needs the code {', '.join(sorted(map(str, code)))}. If you trust it, add trust_code=true.",
    )
    starts = ("init_from", "latent_from", "recalibrate", "entropy_model")
    request.warn_of_unused(dict.fromkeys(starts, "continue_from gives the weights and the patcher"))
    stage = recorded["stage"] if values["stage"] == "both" and recorded["stage"] != "blt" else values["stage"]
    values |= {
        "stage": stage,
        "init_from": None,
        "latent_from": None,
        "recalibrate": False,
        "entropy_model": None,
    }
    return replace(request, values=values)


def _overlaid(recorded: Any, asked: Any, key: str, request: Request) -> Any:
    if not (isinstance(recorded, dict) and isinstance(asked, dict)):
        is_set = any(f"{each}.".startswith(f"{key}.") for each in request.typed | request.in_files)
        return asked if is_set else recorded
    merged = deepcopy(recorded)
    for name, value in asked.items():
        inner = f"{key}.{name}"
        if name in merged:
            merged[name] = value if inner in request.typed else _overlaid(merged[name], value, inner, request)
        elif request.sets(inner):
            merged[name] = value
    return merged
