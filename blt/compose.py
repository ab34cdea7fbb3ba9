"""From key=value arguments to a `Request`, through Hydra. A default stands once, on its dataclass: `NAME_defaults`
lists such a class's fields, and YAML presets build on it.
"""

import argparse
import difflib
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, fields, is_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import ConfigTypeError, OmegaConfBaseException

from blt.config import Request
from blt.config.schema import default_of, flatten, plain
from blt.data.config import DataConfig
from blt.distributed.launch import Hardware
from blt.errors import BLTError, first_line, require
from blt.generation.sampling import Sampling
from blt.models.build import MODEL_KINDS
from blt.patching.kinds import PATCHER_KINDS
from blt.training.config import LoggerConfig, OptimizerConfig, RunConfig, TrainerConfig
from blt.training.memory import Device, Network
from blt.training.run_folder import default_run_dir

# Inside the package when installed from a wheel, and beside it in a clone.
CONFIGS = next(path for parent in Path(__file__).parents[:2] if (path := parent / "configs").is_dir())
_QUOTES = ("'", '"')
# Paths may hold spaces, brackets and any script, which Hydra's grammar would want quoted.
_PATH_KEY = re.compile(
    r"([\w.]+\.)?(path|valid_path|run_dir|cache_dir|checkpoint|output|file|entropy_model|tokenizer|hub|\w+_from)"
    r"|sets\.\w+"
)
_PATH_OR_LIST_KEY = re.compile(r"runs|(watch\.)?tasks|watch\.prompts|data\.(.+\.)?exclude")
_DATA_PATH_KEY = re.compile(r"data\.(.+\.)?(valid_)?path|sets\.\w+")
# One path of a list: in quotes, or up to a comma outside a glob's brackets and an interpolation's braces.
_LISTED_PATH = re.compile(r"""'[^']*'|"[^"]*"|(?!\s)(\[[^][]*\]|\$\{[^}]*\}|[^][,])+""")
# Their values are taken as typed, commas included.
_TEXT_KEY = re.compile(r"data\.(.+\.)?(separator|join|delimiter)|target_delimiter")
# Mappings whose keys are the user's to choose.
_OPEN_KEY = re.compile(
    r"(data\.sources|sets|callbacks|loggers|optimizer\.lr_scale|model\.task_head)(\..+)?|objective\..+"
)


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
    derived += ["provenance", "positions", "export_settings", "task_head"]
    nodes = {name: defaults_of(cls, derived) for name, cls in classes.items()}
    nodes["sampling"] = defaults_of(Sampling, leave_out=["stop", "logits_processor"])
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
    OmegaConf.register_new_resolver("product", lambda a, b: a * b, replace=True)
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


class Arguments:
    """A command line, as Hydra needs it written."""

    def __init__(self, arguments: Sequence[str]) -> None:
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        for spellings in (("--config-dir", "-cd"), ("--config-path", "-cp"), ("--config-name", "-cn")):
            parser.add_argument(*spellings)
        try:
            flags, rest = parser.parse_known_args(arguments)
        except argparse.ArgumentError as error:
            raise BLTError(str(error)) from None
        self.name: str | None = flags.config_name
        self.primary_folder = _folder(flags.config_path) or CONFIGS
        self.extra_folder = _folder(flags.config_dir)
        if self.name:
            _check_readable(_yaml_file([self.primary_folder, self.extra_folder or CONFIGS], self.name))
        self.rest = [_for_hydra(each) for each in rest]
        register_presets([each for each in (CONFIGS, self.primary_folder, self.extra_folder) if each])
        self.search_path = [_search_path([self.extra_folder])] if self.extra_folder else []


def _folder(name: str | None) -> Path | None:
    require(name is None or Path(name).expanduser().is_dir(), f"There is no config folder {name}.")
    return Path(name).expanduser().absolute() if name else None


def _check_readable(file: Path | None) -> None:
    """Hydra's own error would not name it."""
    try:
        require(not file or isinstance(yaml.safe_load(file.read_text("utf-8")), dict), "it holds no keys")
    except (ValueError, yaml.YAMLError) as error:
        raise BLTError(
            f"{file} is damaged, or is not YAML in UTF-8: {' '.join(str(error).split()):.200}"
        ) from None


def compose(name: str, arguments: Sequence[str]) -> Request:
    """The config for a single run of the command `name`."""
    for each in arguments:
        require(
            isinstance(each, str), f'Each setting is a string such as "model=blt_tiny", not {each!r:.60}.'
        )
    given = Arguments(arguments)
    with hydra_errors_explained(name, given.rest), _own_hydra(given.primary_folder):
        composed = hydra.compose(
            given.name or name, [*given.rest, *given.search_path], return_hydra_config=True
        )
        with open_dict(composed):
            settings = composed.pop("hydra")
        return request_of(name, composed, settings)


def value_of(key: str, name: str, arguments: Sequence[str], deciding: Sequence[str]) -> Any:
    """Under the arguments that set `deciding` keys. The others may be sweeps."""
    given = Arguments(arguments)
    keys = [each for each in given.rest if each.lstrip("+").partition("=")[0] in deciding]
    with hydra_errors_explained(name, given.rest), _own_hydra(given.primary_folder):
        return hydra.compose(given.name or name, [*keys, *given.search_path]).get(key)


@contextmanager
def _own_hydra(folder: Path) -> Iterator[None]:
    """The caller may be a Hydra program itself."""
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(folder), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = outer


def request_of(command: str, composed: DictConfig, settings: Any) -> Request:
    """`settings` is Hydra's own part of the config."""
    typed = cast(list[str], OmegaConf.to_container(settings.overrides.task))
    folders = [Path(each.path) for each in settings.runtime.config_sources if each.schema == "file"]
    if composed.get("arm") is not None:
        keys = [*_keys_of_arm(composed), *typed, _search_path(folders)]
        composed = (
            GlobalHydra.instance()
            .config_loader()
            .load_configuration(settings.job.config_name, keys, RunMode.RUN)
        )
    with open_dict(composed):
        # A run's config.yaml records the first two.
        for key in ("overrides", "sweep_dir", "arm", "arms", "control", "hydra"):
            composed.pop(key, None)
    values = cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
    values.pop("study", None)  # Only other keys read it.
    # Tracing the files takes as long as composing did, so it is done only where it can matter.
    matters = (
        folders != [CONFIGS]
        or values.get("init_from")
        or values.get("continue_from")
        or values.get("stage") == "entropy_lm"
    )
    written = dict(_keys_in_files(command, settings.job.config_name, typed, folders)) if matters else {}
    own = frozenset(key for key, file in written.items() if not file.is_relative_to(CONFIGS))
    request = Request(values, tuple(each.replace("++", "+", 1) for each in typed), frozenset(written), own)
    return replace(request, implied=frozenset(_followers(composed, request.typed)))


def _followers(composed: DictConfig, keys: set[str]) -> Iterator[str]:
    """The keys that interpolate one of `keys`, as a decoder's dropout does the encoder's."""
    for key, value in flatten(cast(dict[str, Any], OmegaConf.to_container(composed))):
        if found := re.fullmatch(r"\$\{(\.*)([\w.]+)}", str(value)):
            folder = key.split(".")[: -len(found[1])]
            yield from [key] if ".".join([*folder, found[2]]) in keys else ()


def _keys_of_arm(composed: DictConfig) -> list[str]:
    """A study's arms need not form a grid: each is a line of keys, which come before those that are typed."""
    arms, name = cast(dict[str, Any], OmegaConf.to_container(composed.arms)), composed.arm
    require(
        name in arms, f"There is no arm {name}. This experiment has: {', '.join(map(str, arms)) or 'none'}."
    )
    require(isinstance(arms[name], str), f"arms.{name} must be one line of keys, as on the command line.")
    return [*map(_for_hydra, arms[name].split())]


def _search_path(folders: Sequence[Path]) -> str:
    return f"hydra.searchpath=[{','.join(_quoted(f'file://{each}') for each in folders)}]"


def _keys_in_files(
    command: str, primary: str, typed: Sequence[str], folders: list[Path]
) -> Iterator[tuple[str, Path]]:
    """The keys of the files that were chosen, and are not merely the command's defaults."""
    loader = GlobalHydra.instance().config_loader()
    choices = [each for each in typed if "." not in each.partition("=")[0].partition("@")[0]]
    search = [_search_path(folders)]

    def files(name: str, overrides: list[str]) -> list[tuple[Path, str]]:
        listed = loader.compute_defaults_list(name, overrides + search, RunMode.RUN).defaults
        found = ((_yaml_file(folders, str(each.config_path)), each.package or "") for each in listed)
        return [(file, package) for file, package in found if file]

    defaults = files(command, []) if _yaml_file(folders, command) else []
    for file, package in files(primary, choices):
        if (file, package) not in defaults:
            content = cast(dict[str, Any], OmegaConf.to_container(OmegaConf.load(file)))
            for key, _ in flatten(content, f"{package}." if package else ""):
                if key.removeprefix(f"{package}.") != "defaults":
                    yield key, file


def _yaml_file(folders: Sequence[Path], name: str) -> Path | None:
    files = (folder / f"{name.removesuffix('.yaml')}.yaml" for folder in folders)
    return next((file for file in files if file.is_file()), None)


def _for_hydra(argument: str) -> str:
    written, equals, value = argument.partition("=")
    key = written.lstrip("+")
    if not equals or argument.startswith(("-", "~")):
        return argument
    if key in ("entropy.model", "entropy.optimizer") and not value.startswith("{"):
        return f"{key.replace('.', '/')}={value}"
    is_mapping = "." in key or value.startswith("{")
    if "@" not in key and is_mapping and _OPEN_KEY.fullmatch(key):
        written = f"++{key}"
    exists, inner = os.path.lexists(value), value[1:-1]
    is_list = value == f"[{inner}]" and not {"[", "]"} & set(_LISTED_PATH.sub("", inner))
    if _DATA_PATH_KEY.fullmatch(key) and is_list and not exists:
        paths = (found[0].rstrip() for found in _LISTED_PATH.finditer(inner))
        return f"{written}=[{','.join(each if each[0] in _QUOTES else _quoted(each) for each in paths)}]"
    is_path = _PATH_KEY.fullmatch(key) or (_PATH_OR_LIST_KEY.fullmatch(key) and not value.startswith("["))
    is_single = "," not in value or exists  # A comma may also be a sweep.
    is_text = _TEXT_KEY.fullmatch(key) and not re.fullmatch(r"\\\W", value)  # Hydra's own escape stays.
    if (is_text or (is_path and is_single)) and value != "null" and not value.startswith((*_QUOTES, "${")):
        value = _quoted(value)
    return f"{written}={value}"


def _quoted(value: str) -> str:
    """In Hydra's grammar, backslashes are doubled only before a quote."""
    return "'{}'".format(re.sub(r"(\\*)('|\Z)", lambda found: 2 * found[1] + "\\'" * len(found[2]), value))


@contextmanager
def hydra_errors_explained(name: str, arguments: Sequence[str]) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Defaults list is missing `_self_`")
            yield
    except MissingConfigException as error:
        options = f" Choose from: {', '.join(error.options)}." if error.options else ""
        raise BLTError(f"There is no config {error.missing_cfg_file}.{options}") from None
    except OverrideParseException as error:
        raise BLTError(
            f"Cannot read the argument {error.override!r}. Write key=value, and quote a value with "
            "special characters twice: \"key='a (b)'\"."
        ) from None
    except (HydraException, OmegaConfBaseException) as error:
        if unknown := re.match(r"Could not override '([^']*)'", str(error)):
            raise BLTError(_unknown_key(unknown[1], name, arguments)) from None
        if known := re.match(r"Could not append to config. An item is already at '([^']*)'", str(error)):
            raise BLTError(f"{known[1]} is a key already, so write it without the +.") from None
        if isinstance(error.__cause__, ConfigTypeError):
            raise BLTError("A config file has a mapping where a list belongs, or the reverse.") from None
        if "Ambiguous value" in str(error):
            raise BLTError(f"{first_line(error)}. Add -m to sweep over the values, or quote them.") from None
        raise BLTError(
            f"{first_line(error)} {first_line(error.__cause__) if error.__cause__ else ''}"
        ) from None


def _unknown_key(key: str, name: str, arguments: Sequence[str]) -> str:
    known = {path.name for path in CONFIGS.iterdir() if path.is_dir()}
    groups = [each for each in arguments if "," not in each and each.partition("=")[0] in known]
    try:
        with _own_hydra(CONFIGS):
            known |= dict(
                flatten(cast(dict[str, Any], OmegaConf.to_container(hydra.compose(name, groups))))
            ).keys()
    except HydraException:
        pass  # The mistake lies in a group, so only groups can be suggested.
    if key.endswith("_target_"):
        return f"Unknown key {key}. To add it, write +{key}."
    close = difflib.get_close_matches(key, known - {key}, n=1)
    return f"Unknown key {key}. " + (f"Did you mean {close[0]}?" if close else "--help lists the keys.")
