"""Runs a command under Hydra, and hands it its config as plain data."""

import difflib
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from blt.cli.console import EXPECTED_FAILURES, explanation, mistakes_explained, set_up_logging
from blt.errors import BLTError, first_line
from blt.schema import flatten
from blt.training.launch import default_run_dir

# Inside the package when installed from a wheel, and beside it in a clone.
CONFIGS = next(path for parent in Path(__file__).parents[1:3] if (path := parent / "configs").is_dir())

# Takes the config, the overrides as typed, and in a sweep the job's own folder.
Job = Callable[[dict[str, Any], Sequence[str], Path | None], Any]

# Paths may hold spaces, brackets and any script, which Hydra's grammar would want quoted.
_PATH_KEY = re.compile(
    r"\+*([\w.]+\.)?(path|valid_path|run_dir|cache_dir|checkpoint|output|file|entropy_model|init_from)"
)


def _sweep_dir(named: str | None) -> str:
    return named or str(default_run_dir("sweep"))


OmegaConf.register_new_resolver("sweep_dir", _sweep_dir, use_cache=True, replace=True)

# For studies that tie one size to another.
OmegaConf.register_new_resolver("times", lambda a, b: round(a * b), replace=True)
OmegaConf.register_new_resolver("minus", lambda a, b: a - b, replace=True)


def run_with_hydra(name: str, arguments: Sequence[str], job: Job) -> None:
    """For the commands that can be swept."""
    saved = sys.argv
    sys.argv = [saved[0], *map(_for_hydra, arguments)]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Otherwise Hydra prints errors in its own way, and exits.
    try:
        with _hydra_errors_explained(name, arguments):
            hydra.main(str(CONFIGS), name, version_base="1.3")(lambda composed: _as_task(job, composed))()
    finally:
        sys.argv = saved


def _as_task(job: Job, composed: DictConfig) -> Any:
    set_up_logging()  # A cluster's job starts here, in a new process.
    with _hydra_errors_explained("train", ()):
        values = as_plain(composed)
    hydra_config = HydraConfig.get()
    if hydra_config.mode != RunMode.MULTIRUN:
        with mistakes_explained():
            return job(values, hydra_config.overrides.task, None)
    try:
        return job(values, hydra_config.overrides.task, Path(hydra_config.runtime.output_dir))
    except EXPECTED_FAILURES as error:
        # Hydra runs the other jobs, and then raises only the first failure.
        print(f"Job {hydra_config.job.num} failed. {explanation(error)}", file=sys.stderr)
        raise BLTError(f"Job {hydra_config.job.num} of the sweep failed: {error}") from None


def compose(name: str, arguments: Sequence[str], verbatim: Sequence[str] = ()) -> dict[str, Any]:
    """The config for a single run. The values of `verbatim` keys bypass Hydra's grammar."""
    if {"-h", "--help"} & set(arguments):
        print((CONFIGS / f"{name}.yaml").read_text("utf-8"))
        sys.exit(0)
    pairs = [argument.partition("=") for argument in arguments]
    overrides = [
        _for_hydra(argument)
        for argument, (key, _, _) in zip(arguments, pairs, strict=True)
        if key not in verbatim
    ]
    with (
        _hydra_errors_explained(name, arguments),
        hydra.initialize_config_dir(str(CONFIGS), version_base="1.3"),
    ):
        config = as_plain(hydra.compose(name, overrides))
    return config | {key: value for key, _, value in pairs if key in verbatim}


def as_plain(config: DictConfig) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))


def _for_hydra(argument: str) -> str:
    key, _, value = argument.partition("=")
    if key in ("entropy.model", "entropy.optimizer"):
        return f"{key.replace('.', '/')}={value}"
    is_plain = "," not in value or Path(value).exists()  # A comma may also be a sweep.
    if _PATH_KEY.fullmatch(key) and is_plain and value != "null" and value[:1] not in ("'", '"', "$"):
        return "{}='{}'".format(key, value.replace("'", "\\'"))
    return argument


@contextmanager
def _hydra_errors_explained(name: str, arguments: Sequence[str]) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=UserWarning, module="hydra")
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
        if "Ambiguous value" in str(error):
            raise BLTError(f"{first_line(error)}. Add -m to sweep over the values, or quote them.") from None
        raise BLTError(
            f"{first_line(error)} {first_line(error.__cause__) if error.__cause__ else ''}"
        ) from None


def _unknown_key(key: str, name: str, arguments: Sequence[str]) -> str:
    groups = [each for each in arguments if "," not in each and (CONFIGS / each.partition("=")[0]).is_dir()]
    known = {*(path.name for path in CONFIGS.iterdir() if path.is_dir())}
    try:
        with hydra.initialize_config_dir(str(CONFIGS), version_base="1.3"):
            known |= dict(
                flatten(cast(dict[str, Any], OmegaConf.to_container(hydra.compose(name, groups))))
            ).keys()
    except HydraException:
        pass  # The mistake lies in a group, so only groups can be suggested.
    close = difflib.get_close_matches(key, known - {key}, n=1)
    return f"Unknown key {key}. " + (f"Did you mean {close[0]}?" if close else "--help lists the keys.")
