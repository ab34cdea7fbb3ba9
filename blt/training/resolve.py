"""From a command's keys to a complete config for each of its stages."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from blt.config import Request
from blt.config.plugins import (
    HEAD_LOSS,
    LABEL_HEAD,
    Plugin,
    targets_in,
)
from blt.config.schema import flatten, plain
from blt.errors import BLTError, require
from blt.formats.llama import Llama
from blt.models.base import Provenance
from blt.patching.kinds import parse_patcher
from blt.training.config import SMALL_WIDTH, RunConfig, auto_rate, width_of
from blt.training.continue_from import check_can_continue, with_inherited_values
from blt.training.entropy_model import needs_entropy_model
from blt.training.init_from import start_of, with_start
from blt.training.run_folder import Run, default_run_dir

_LLAMA_LR_SCALE = 0.1
_FINE_TUNING_RATE = 1e-4
_OF_THE_LAST_STAGE = {
    **dict.fromkeys(("init_from", "latent_from", "objective")),
    **{"recalibrate": False, "callbacks": {}, "loggers": {}, "watch": {}, "schedule": {}},
}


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
    start = start_of(request) if values["init_from"] else None
    left_out = set[str]()
    if start and start.changes:
        left_out = {f"model.{key}" for key, _ in flatten(values["model"]) if key not in start.changes}
        values["model"] = plain(start.model)
    last = RunConfig.from_plain(values | {"stage": "baseline" if asked == "both" else asked, "run_dir": "."})
    _refuse_contradictions(request, last, bool(start and start.resized))
    written, last = last, _with_latent_rate(with_start(last, start) if start else _with_its_parts(last))
    last = last if asked == "entropy_lm" else _with_its_head(last)
    stage: Any = last.model.stage if asked == "both" else asked
    both = asked == "both" and stage == "blt"
    run_dir = _run_dir(values["run_dir"] or default_run_dir(stage, command), both)
    last = replace(last, stage=stage, run_dir=run_dir / "blt" if both else run_dir)
    last = _with_its_rate(last, request) if values["optimizer"]["lr"] == "auto" else last
    _check_model_suits_stage(last)
    _check_schedule(last)
    # Stored entropies are those of whole rows.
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
