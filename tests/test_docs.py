"""The reference is complete and names nothing that is gone, and links lead somewhere."""

import inspect
import re
from functools import reduce

import pytest

import blt
from blt.compose import generated
from blt.config.schema import flatten
from blt.models.label_head import LABEL_SCORES
from tests.commands import ROOT, read_json

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def listed(heading):
    """The names in the first column of the section's tables."""
    section = re.split(r"^#+ ", (ROOT / "docs/reference.md").read_text(), flags=re.MULTILINE)
    (text,) = (each for each in section if each.startswith(f"{heading}\n"))
    return {
        name
        for cell in re.findall(r"^\| (.*?) \|", text, re.MULTILINE)
        for name in re.findall("`(.*?)`", cell)
    }


def test_the_python_interface_is_listed_with_its_arguments():
    names = {entry.partition("(")[0]: entry.partition("(")[2].rstrip(")") for entry in listed("Python")}
    methods = {
        f"lm.{name}"
        for name, _ in inspect.getmembers(blt.LanguageModel, inspect.isfunction)
        if name[0] != "_"
    }
    exports = {f"blt.{name}" for name in blt.__all__} | {
        f"blt.lightning.{name}" for name in blt.lightning.__all__
    }
    assert names.keys() == (methods | exports) - {"blt.LanguageModel"}
    for name, arguments in names.items():
        found = reduce(getattr, name.split(".")[1:], blt.LanguageModel if name.startswith("lm.") else blt)
        if arguments:
            assert arguments.replace("*", "").split(", ") == [
                each for each in inspect.signature(found).parameters if each != "self"
            ]


def keys_of(*kinds):
    return {key for kind in kinds for key, _ in flatten(generated()[f"{kind}_defaults"])}


def test_every_key_is_listed():
    for group in ("trainer", "data"):
        assert listed(f"`{group}`") == keys_of(group)
    assert listed("`optimizer`") == {key.partition(".")[0] for key in keys_of("optimizer")}
    assert listed("`patcher`") == keys_of("entropy", "strided", "space", "subword", "learned")
    stacks = {"encoder", "latent", "decoder"}
    model = keys_of("blt", "byte_lm", "byte_cnn", "megabyte", "token_lm", "hnet")
    assert listed("`model`") == stacks | {key for key in model if key.partition(".")[0] not in stacks}
    entropy = {f"entropy.{key}" for key in blt.api.compose("train", []).values["entropy"]}
    assert listed("Keys of `blt train`") == keys_of("run") | entropy | {
        *("stage", "arm", "arms", "control", "study"),
        *(f"logger.{key}" for key in keys_of("logger")),
    }


def test_every_metric_is_listed(trained):
    columns = (trained / "blt/metrics.csv").read_text().splitlines()[0].split(",")
    assert {name for name in listed("Metrics") if "/" not in name} == {
        *columns,
        "inner_patch_size",
        *(f"valid_{each}" for each in LABEL_SCORES),
        *read_json(trained / "blt/metrics.json"),
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
