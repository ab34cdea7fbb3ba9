import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from blt.cli import VERBS
from blt.compose import compose
from blt.config.schema import flatten
from tests import commands
from tests.commands import ROOT


def help_of(capsys, *arguments):
    with pytest.raises(SystemExit) as done:
        commands.blt(*arguments, "--help")
    assert not done.value.code
    return capsys.readouterr().out


def entries(text):
    """By key, its value and the meaning below it."""
    return {
        key: (value, " ".join(meaning.split()))
        for keys, meaning in re.findall(r"^((?:[\w.]+=.*\n)+)((?:    .*\n)*)", text, re.MULTILINE)
        for key, _, value in (line.partition("=") for line in keys.splitlines())
    }


def in_the_reference(key):
    (meaning,) = re.findall(rf"^\| `{key}`.*? \| (.*) \|$", (ROOT / "docs/reference.md").read_text(), re.M)
    return meaning


@pytest.mark.parametrize("verb", VERBS)
def test_every_verbs_help_names_all_of_its_keys(verb, capsys):
    text = help_of(capsys, verb)
    required = {"export": ["output=x"], "publish": ["repo=a/b"], "convert": ["checkpoint=x", "output=x"]}
    values = compose(verb, required.get(verb, [])).values
    assert f"blt {verb} " in text.splitlines()[0]
    assert [key for key in values if not re.search(rf"^(  - )?{key}[:=.]", text, re.MULTILINE)] == []


@pytest.mark.parametrize(
    "command",
    [
        "train",
        "train model=hnet2_tiny logger=wandb",
        "train model=token_tiny objective=tempered",
        "plan",
        "prepare",
        "eval",
    ],
)
def test_each_key_has_a_meaning_in_plain_text(command, capsys):
    verb, *keys = command.split()
    shown = entries(help_of(capsys, verb, *keys))
    assert (
        shown.keys() - {"arm", "arms", "control", "study"} == dict(flatten(compose(verb, keys).values)).keys()
    )
    assert [key for key, (_, meaning) in shown.items() if not meaning or "](" in meaning] == []


@pytest.mark.parametrize("verb", ["train", "plan", "prepare"])
@pytest.mark.slow
def test_values_follow_what_is_typed_and_meanings_are_the_references(verb, capsys):
    typed = ("model.encoder.width=48", "data.path=[a b,c]", "experiment=cpu/boundaries", "arm=blt_strided")
    shown = entries(help_of(capsys, verb, *typed, "entropy.optimizer.clip=3", "+patcher.mine=1"))
    assert shown["model.encoder.width"] == shown["model.decoder.width"] == ("48", in_the_reference("layers"))
    assert shown["entropy.optimizer.clip"] == ("3", in_the_reference("clip"))
    assert shown["model.ngrams.average"][1] == in_the_reference("ngrams.average")
    assert shown["data.path"] == ('["a b","c"]', in_the_reference("path"))
    assert (shown["arm"][0], shown["patcher.kind"][0]) == ("blt_strided", "strided")
    assert "patcher=strided" in shown["arms.blt_strided"][0]
    assert shown["patcher.mine"] == ("1", "")
    assert shown["cache_dir"][1] == "Where the stores are kept"  # A link, in the reference.


def test_a_commands_own_keys_and_the_groups_are_shown_too(capsys):
    assert entries(help_of(capsys, "plan", "output=a.json"))["output"] == ("a.json", "a JSON file")
    Path("conf/experiment/own").mkdir(parents=True)
    Path("conf/experiment/own/first.yaml").touch()
    lines = help_of(capsys, "train", "-m", "--config-dir", "conf").splitlines()
    assert {"logger: csv, tensorboard, wandb", "experiment: own/first"} <= set(lines)


@pytest.mark.slow
def test_the_wheel_holds_what_help_reads():
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={Path.cwd()}"]
    subprocess.run(build, cwd=ROOT, check=True)
    shutil.unpack_archive(next(Path().glob("*.whl")), "site", "zip")
    program = "import blt.cli; print(blt.__file__); blt.cli.main()"
    text = subprocess.check_output(
        [sys.executable, "-c", program, "train", "--help"], env=os.environ | {"PYTHONPATH": "site"}, text=True
    )
    assert Path(text.splitlines()[0]).resolve() == Path("site/blt/__init__.py").resolve()
    assert entries(text)["optimizer.clip"] == ("1.0", in_the_reference("clip"))
