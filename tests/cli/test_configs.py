"""Every config composes and passes the checks, also those that only a cluster can run."""

import re
import shlex
from dataclasses import replace

import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser

from blt import BLTError
from blt.cli.train import control_of
from blt.compose import CONFIGS, compose
from blt.training.resolve import stages_of
from tests.commands import ROOT, stages


def options(group):
    files = sorted((CONFIGS / group).rglob("*.yaml"))
    return [
        f"{group}={file.relative_to(CONFIGS / group).with_suffix('')}"
        for file in files
        if file.stem not in ("stage_one", "hardware", "custom", "blt", "hnet", "learned", "learned_short")
    ]


def sweep_of(option):
    content = yaml.safe_load((CONFIGS / f"{option.replace('=', '/')}.yaml").read_text())
    return content.get("hydra", {}).get("sweeper", {}).get("params", {})


def check(arguments, config="train", own_keys=()):
    """The first and the last value of each swept key."""
    values = [[each] for each in arguments if each.startswith("--")]
    for override in OverridesParser.create().parse_overrides(
        [each for each in arguments if [each] not in values]
    ):
        choices = list(override.sweep_string_iterator()) if override.is_choice_sweep() else []
        if not override.key_or_group.startswith("hydra") and (choices or not override.is_sweep_override()):
            values.append(
                [f"{override.get_key_element()}={each}" for each in choices] or [override.input_line]
            )
    for arguments in {
        tuple(each[index % len(each)] for each in values) for index in range(max(map(len, values), default=1))
    }:
        composed = compose(config, arguments)
        if config != "eval":
            assert stages_of(
                replace(
                    composed,
                    values={key: value for key, value in composed.values.items() if key not in own_keys},
                )
            )


@pytest.mark.parametrize(
    "option",
    [
        each if number % 4 == 0 else pytest.param(each, marks=pytest.mark.slow)
        for group in ("model", "patcher", "data", "optimizer", "trainer", "logger")
        for number, each in enumerate(options(group))
    ],
)
def test_presets(option):
    check([option])


@pytest.mark.slow
@pytest.mark.parametrize("option", options("experiment"))
def test_experiments(option):
    check([option, *(f"{key}={value}" for key, value in sweep_of(option).items())])


def test_an_arm_is_a_line_of_keys_that_typed_ones_override():
    (config,) = stages("experiment=cpu/boundaries", "arm=blt_strided", "patcher.patch_size=3")
    assert (config.model.kind, config.patcher.kind, config.patcher.patch_size) == ("blt", "strided", 3)
    with pytest.raises(BLTError, match="This experiment has: blt_strided, blt_space"):
        stages("experiment=cpu/boundaries", "arm=other")


@pytest.mark.parametrize(
    "study", [each for each in options("experiment") if "/" in each and "base" not in each]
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


def test_stage_one_alone_takes_the_settings_that_it_has_in_a_run_of_both():
    for experiment in ("experiment=smoke", "experiment=paper_1b", "experiment=speedrun_entropy"):
        alone, first = (stages(experiment, *stage)[0] for stage in (["stage=entropy_lm"], []))
        assert (alone.model, alone.optimizer, alone.trainer) == (first.model, first.optimizer, first.trainer)


def documented_commands():
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        text = page.read_text().replace("\\\n", " ")
        yield from re.findall(
            r"^(?:[^`|#\n]* )?(?:blt )?(train|eval|plan|prepare)(?:\.py)? (\S*=.*|-m .*)$", text, re.MULTILINE
        )


@pytest.mark.parametrize(("verb", "rest"), list(documented_commands()))
@pytest.mark.slow
def test_the_commands_in_the_docs(verb, rest):
    # These need a download or a file of the reader's, and other tests cover them.
    needs_files = (
        "-m",
        "$DATA",
        "init_from=",
        "continue_from=",
        "latent_from=",
        "model.context=",
        "patcher._target_=my_patcher",
        "patcher=custom",
        "+patcher.",
    )
    rest = re.sub(
        r"\$\(\(.*\)\)", "500", rest.replace("--config-dir examples", f"--config-dir={ROOT}/examples")
    )
    arguments = [each for each in shlex.split(rest, comments=True) if not each.startswith(needs_files)]
    check(
        arguments,
        verb,
        own_keys=(
            "workers",
            "show",
            "refresh",
            "nodes",
            "gpu",
            "network",
            "flops_per_second",
            "bytes_per_second",
            "output",
        ),
    )
