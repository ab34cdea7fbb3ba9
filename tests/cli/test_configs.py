"""Every config composes and passes the checks, also those that only a cluster can run."""

import re
import shlex
import shutil
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser

from blt import BLTError
from blt.cli.train import control_of
from blt.compose import CONFIGS, compose
from tests import commands, llamas
from tests.commands import FIXTURES, ROOT, stages


def options(group):
    files = sorted((CONFIGS / group).rglob("*.yaml"))
    return [
        f"{group}={file.relative_to(CONFIGS / group).with_suffix('')}"
        for file in files
        if file.stem not in ("stage_one", "hardware", "custom", "blt", "hnet", "learned", "learned_short")
    ]


def converted(name):
    llamas.saved("smollm2", "teacher")
    commands.blt("convert", "checkpoint=teacher", f"output={name}", "model.ngrams.rows=97")
    return name


def sweep_of(option):
    content = yaml.safe_load((CONFIGS / f"{option.replace('=', '/')}.yaml").read_text())
    return content.get("hydra", {}).get("sweeper", {}).get("params", {})


def check(arguments):
    """Each value of each swept key, though not every combination."""
    values = []
    for override in OverridesParser.create().parse_overrides(arguments):
        choices = list(override.sweep_string_iterator()) if override.is_choice_sweep() else []
        if not override.key_or_group.startswith("hydra") and (choices or not override.is_sweep_override()):
            values.append(
                [f"{override.get_key_element()}={each}" for each in choices] or [override.input_line]
            )
    for index in range(max(map(len, values))):
        assert stages(*(each[index % len(each)] for each in values))


@pytest.mark.parametrize(
    "option",
    [
        each
        for group in ("model", "patcher", "data", "optimizer", "trainer", "logger", "objective")
        for each in options(group)
    ],
)
def test_presets(option):
    check([option])


@pytest.mark.parametrize(
    "option",
    [pytest.param(each, marks=[pytest.mark.slow] * bool(sweep_of(each))) for each in options("experiment")],
)
def test_experiments(option):
    start = [f"init_from={converted('bytes')}"] if option.endswith("convert") else []
    check([option, *start, *(f"{key}={value}" for key, value in sweep_of(option).items())])


def test_an_arm_is_a_line_of_keys_that_typed_ones_override():
    (config,) = stages("experiment=cpu/boundaries", "arm=blt_strided", "patcher.patch_size=3")
    assert (config.model.kind, config.patcher.kind, config.patcher.patch_size) == ("blt", "strided", 3)
    with pytest.raises(BLTError, match="This experiment has: blt_strided, blt_space"):
        stages("experiment=cpu/boundaries", "arm=other")


@pytest.mark.parametrize(
    "study",
    [
        each
        for each in options("experiment")
        if "/" in each and not re.search("base|convert|control|rates", each)
    ],
)
@pytest.mark.slow
def test_every_study_has_a_control_with_no_latent_model(study):
    if keys := control_of([study]):
        check(keys)
    else:
        swept = sweep_of(study)
        key = "arm" if "arm" in swept else "model"
        keys = [study, f"{key}={re.findall('[a-z_]*(?:no_latent|local_)[a-z_0-9]*', swept[key])[0]}"]
    assert stages(*(each for each in keys if "," not in each))[-1].model.kind == "byte_lm"


@pytest.mark.slow
def test_stage_one_alone_takes_the_settings_that_it_has_in_a_run_of_both():
    for experiment in ("experiment=smoke", "experiment=paper_1b", "experiment=speedrun_entropy"):
        alone, first = (stages(experiment, *stage)[0] for stage in (["stage=entropy_lm"], []))
        assert (alone.model, alone.optimizer, alone.trainer) == (first.model, first.optimizer, first.trainer)


def documented_commands():
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        text = page.read_text().replace("\\\n", " ")
        for name, value in re.findall(r'^([A-Z]+)="(.*)"$', text, re.MULTILINE):
            text = text.replace(f"${name}", value)
        # The loop over a run's checkpoints, at the last one that `trained` has.
        text = text.replace("$((step * 5 / 4))", "25").replace("$step", "20")
        yield from re.findall(
            r"^(?:[^`|#\n]* )?(?:blt )?(train|eval|plan|prepare)(?:\.py)? (\S*=.*|-m .*)$", text, re.MULTILINE
        )


def provide(name, trained):
    """A folder takes the place of a model on the hub, and `trained` that of the reader's earlier runs."""
    if name.startswith("facebook/"):
        shutil.copytree(FIXTURES / "released-format/meta", name)
    elif name in ("bytes", "smol"):
        converted(name)
    elif re.search("llama|smollm", name, re.IGNORECASE):
        llamas.saved("smollm2", name)
    else:
        shutil.copytree(trained, name.partition("/checkpoints/")[0])


class Checked(Exception):
    pass


@pytest.mark.parametrize(("verb", "rest"), list(documented_commands()))
@pytest.mark.slow
def test_the_commands_in_the_docs(verb, rest, trained, monkeypatch, capsys):
    """Each runs with all of its keys, up to where it would read its data."""
    jobs = []

    def job(*arguments):
        jobs.append(arguments)
        if verb == "prepare":
            raise Checked
        return SimpleNamespace(metrics={"valid_bpb": 1.0})

    for name in ("train.run_stages", "eval.run_on_ranks", "prepare.build_corpora", "plan.print_table"):
        monkeypatch.setattr(f"blt.cli.{name}", job)
    Path("examples").symlink_to(ROOT / "examples")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    Path("my_patcher.py").write_text(next(each for each in blocks if "class AfterMarks" in each))
    if verb == "eval":
        provide("outputs/newest", trained)
    for name in re.findall(r"\b(?:init|continue|latent)_from=(\S+)", rest):
        provide(name, trained)
    arguments = shlex.split(rest, comments=True)
    # Hydra checks a cluster's keys, and then the jobs run here.
    of_a_cluster = [each for each in arguments if re.match("hydra[./]launcher", each)]
    if of_a_cluster:
        compose(verb, of_a_cluster)
    with suppress(Checked):
        commands.blt(verb, *(each for each in arguments if each not in of_a_cluster))
    assert len(jobs) >= (2 if "-m" in arguments else 1)
    assert "no effect" not in capsys.readouterr().err
