"""Hands a command its request: once, or once for each job of a sweep, which SLURM may requeue."""

import json
import math
import os
import re
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from textwrap import fill, indent
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigLoadError
from hydra.types import RunMode
from omegaconf import DictConfig

from blt.compose import (
    CONFIGS,
    Arguments,
    compose,
    generated,
    hydra_errors_explained,
    register_presets,
    request_of,
    value_of,
)
from blt.config import Request
from blt.config.schema import flatten
from blt.distributed import launch
from blt.errors import BLTError, require
from blt.io.console import explanation, set_up_logging

# Takes the request, and in a sweep the job's own folder.
Job = Callable[[Request, Path | None], Any]
# What train.yaml says for Hydra's sake, and a run's config.yaml does not.
_LEAVE_NO_FILES = (
    "hydra.run.dir=.",
    "hydra.output_subdir=null",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
)
_MOST_REQUEUES = 100
_SECONDS_TO_REQUEUE = 60


def single_request(name: str, arguments: Sequence[str], verbatim: Sequence[str] = ()) -> Request:
    """For the commands that cannot be swept. The values of `verbatim` keys bypass Hydra's grammar."""
    _help_if_asked(name, arguments)
    pairs = [argument.partition("=") for argument in arguments]
    request = compose(name, ["".join(pair) for pair in pairs if pair[0] not in verbatim])
    request.values.update({key: value for key, _, value in pairs if key in verbatim})
    return request


def _help_if_asked(name: str, arguments: Sequence[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        typed = [each for each in arguments if each not in ("-h", "--help", "-m", "--multirun", "--resolve")]
        print(_keys_explained(name, typed) if name in ("train", "plan", "prepare", "eval") else _help(name))
        sys.exit(0)


def _help(name: str) -> str:
    """The command's YAML with its comments, and after it those that it includes."""
    if name in generated():
        return yaml.safe_dump(generated()[name], sort_keys=False)
    text = (CONFIGS / f"{name}.yaml").read_text("utf-8")
    included = [each for each in yaml.safe_load(text).get("defaults", []) if isinstance(each, str)]
    return "\n".join([text, *(_help(each) for each in included if each not in ("_self_", "train"))])


def _meanings(name: str) -> dict[str, str]:
    """By dotted key: its row in the reference, or for a command's own key, its comment in the YAML."""
    page, meanings = (CONFIGS.parent / "docs/reference.md").read_text("utf-8"), dict[str, str]()
    page = re.sub(r"\[([^][]*)\]\([^)]*\)", r"\1", page.partition("\n## Keys of ")[2].partition("\n## ")[0])
    for section in page.split("\n### "):
        group = section.split("`")[1].replace("blt train", "")
        for keys, meaning in re.findall(r"^\| (`.*?) \| (.*) \|$", section, re.MULTILINE):
            meanings |= {f"{group}.{key}".lstrip("."): meaning for key in re.findall("`(.*?)`", keys)}
    own = re.findall(r"^(?:  - )?(\w+):.*? # (.*)", _help(name), re.MULTILINE)
    return meanings | dict(own if name != "train" else ())


def _keys_explained(name: str, typed: Sequence[str]) -> str:
    study = () if name == "eval" else ("arm", "arms", "control", "study")  # A request no longer holds them.
    values = compose(name, typed).values | {
        key: value_of(key, name, typed, ("experiment", key)) for key in study
    }
    meanings, lines = _meanings(name) | {"": ""}, defaultdict(list)
    for key, value in flatten(values):
        # Stage 1 has the keys of stage 2, and every stack the same ones.
        general = re.sub(r"^entropy\.(?=\w+\.)|(?<=model\.)(middle\.)?(encoder|latent|decoder)\.", "", key)
        known = max((each for each in meanings if f"{general}.".startswith(f"{each}.")), key=len, default="")
        shown = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=dict)
        lines[known].append(f"{key}=" + re.sub(r'^"([\w./-]+)"$', r"\1", shown))
    text = re.findall(r"^# (.*)", _help(name).partition("defaults:")[0], re.MULTILINE)
    for meaning, keys in groupby(filter(lines.get, meanings), meanings.__getitem__):
        text += [*(line for key in keys for line in lines[key]), indent(fill(meaning, 106), "    ")]
    text.append("\nChoose from a group as group=option:")
    for folder in filter(None, ((given := Arguments(typed)).primary_folder, given.extra_folder)):
        for group in sorted(values.keys() | {"suite" if name == "eval" else "experiment"}):
            if options := sorted((folder / group).rglob("*.yaml")):
                names = ", ".join(str(each.relative_to(folder / group).with_suffix("")) for each in options)
                text.append(fill(f"{group}: {names}", 110, subsequent_indent="    "))
    return "\n".join(text)


def run_jobs(name: str, arguments: Sequence[str], job: Job) -> None:
    """For the commands that can be swept."""
    _help_if_asked(name, arguments)
    given = Arguments(arguments)
    results: list[Any] = []  # Of the jobs that ran in this process.
    flags = [f"--config-dir={given.extra_folder}"] if given.extra_folder else []
    folders = [folder for folder in (given.primary_folder, given.extra_folder) if folder]
    is_a_runs = given.name and any((folder / "run.json").exists() for folder in folders)
    if "hydra/sweeper=optuna" in given.rest and not any("sampler" in each for each in given.rest):
        # So that the same command proposes the same trials, and resumes them.
        given.rest.insert(given.rest.index("hydra/sweeper=optuna"), "hydra.sweeper.sampler.seed=0")
    set_default_requeues(can_resume=name == "train")

    def task(composed: DictConfig) -> Any:
        results.append(_as_task(name, job, composed, folders))
        return results[-1]

    sys.argv = [sys.argv[0], *flags, *_LEAVE_NO_FILES * bool(is_a_runs), *given.rest]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Otherwise Hydra prints errors in its own way, and exits.
    with hydra_errors_explained(name, given.rest):
        decorator = hydra.main(str(given.primary_folder), given.name or name, version_base="1.3")
        decorator(task)()
    require(not results or any(each != math.inf for each in results), "Every trial of the study failed.")


def _as_task(name: str, job: Job, composed: DictConfig, folders: list[Path]) -> Any:
    # A cluster's job starts here, in a new process.
    launch.adopt_slurm_ranks()
    set_up_logging(launch.is_first())
    register_presets(folders)
    settings = HydraConfig.get()
    with hydra_errors_explained(name, ()):
        request = request_of(name, composed, settings)
    if settings.mode != RunMode.MULTIRUN:
        with mistakes_explained():
            return job(request, None)
    try:
        with requeued_once_saved():
            return job(request, Path(settings.runtime.output_dir))
    except Exception as error:
        if (cause := explanation(error)) is None:
            raise
        # Hydra runs the other jobs, and then raises only the first failure.
        print(f"Job {settings.job.num} failed. Error: {cause}", file=sys.stderr)
        if "optuna" in settings.sweeper._target_ and isinstance(error, BLTError):
            return math.inf  # An exception would end the study. This also steers it away from such values.
        raise BLTError(f"Job {settings.job.num} of the sweep failed: {cause}") from None


def set_default_requeues(can_resume: bool) -> None:
    """The launcher's own default is none, after an hour."""
    Plugins.instance()  # Stores the launcher's config, if it is installed.
    store, group, name = ConfigStore.instance(), "hydra/launcher", "submitit_slurm"
    with suppress(ConfigLoadError):
        stored = store.load(f"{group}/{name}.yaml")
        stored.node.max_num_timeout = _MOST_REQUEUES if can_resume else 0
        store.store(name, stored.node, group, provider=stored.provider)


@contextmanager
def requeued_once_saved() -> Iterator[None]:
    """Training keeps SIGUSR2 from submitit until it has saved, since submitit's handler ends the job at once."""
    if "SUBMITIT_FOLDER" not in os.environ:
        yield
        return
    from submitit.core.utils import UncompletedJobError

    try:
        try:
            yield
        except SystemExit as stop:
            if stop.code == 128 + signal.SIGUSR2:
                signal.raise_signal(signal.SIGUSR2)
                _wait_for_the_first_task()
            raise
    except UncompletedJobError:
        raise BLTError(
            "It has reached its time limit, and has no requeue left. Raise hydra.launcher.timeout_min or "
            "max_num_timeout, and run the sweep again with its run_dir."
        ) from None


def _wait_for_the_first_task() -> None:
    """Only that one requeues, and SLURM may kill it as soon as another fails."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    time.sleep(_SECONDS_TO_REQUEUE)


@contextmanager
def mistakes_explained() -> Iterator[None]:
    set_up_logging(launch.is_first())
    try:
        yield
    except BrokenPipeError:  # As in `blt generate … | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if (cause := explanation(error)) is None:
            raise
        # Any rank may be the only one to meet it, as when its node lacks a file.
        if not (isinstance(error, BLTError) and error.relayed):
            print(f"Error: {cause}", file=sys.stderr)
        sys.exit(1)
