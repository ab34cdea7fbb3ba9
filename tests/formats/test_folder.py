import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import blt
from blt import BLTError
from tests import commands, zoo
from tests.commands import FIXTURES, read_json

VERSION_1 = FIXTURES / "format-1"


@pytest.mark.parametrize("name", zoo.MODELS)
def test_a_folder_holds_the_model_and_its_patcher_whole(name):
    zoo.lm(name).save("model")
    assert {file.name for file in Path("model").iterdir()} == {
        "config.json",
        "model.safetensors",
        "README.md",
    }
    assert (
        blt.load("model", trust_code=name == "custom")
        .log_probs(zoo.PROSE)
        .equal(zoo.lm(name).log_probs(zoo.PROSE))
    )
    with pytest.raises(BLTError, match="exists already"):
        zoo.lm(name).save("model")


def test_a_folder_imports_no_code_unless_allowed(monkeypatch):
    zoo.lm("custom").save("model")
    commands.edit_json(
        "model/config.json", lambda old: json.loads(json.dumps(old).replace("tests.zoo", "planted"))
    )
    Path("planted.py").write_text("open('ran', 'w').close()")
    monkeypatch.syspath_prepend(".")
    with pytest.raises(BLTError, match="trust_code"):
        blt.load("model")
    assert not Path("ran").exists()


def retensor(change):
    def damage(folder):
        tensors = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
        change(tensors)
        save_file(tensors, folder / "model.safetensors")

    return damage


def truncate(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-30])


def from_the_future(folder):
    commands.edit_json(folder / "config.json", {"format_version": 2})


HEAD = "model.decoder.head.weight"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (truncate("model.safetensors"), "truncated"),
        (truncate("config.json"), "not valid JSON"),
        (retensor(lambda tensors: tensors.pop(HEAD)), f"{HEAD} is missing"),
        (retensor(lambda tensors: tensors.pop("patcher.source.norm.weight")), "norm.weight is missing"),
        (retensor(lambda tensors: tensors.update(stray=torch.zeros(1))), "no place for: stray"),
        (retensor(lambda tensors: tensors.update({HEAD: torch.zeros(3, 3)})), r"has shape \(3, 3\)"),
        (from_the_future, "format_version 2.*Upgrade"),
    ],
)
def test_a_damaged_folder_is_a_clear_error(damage, message):
    zoo.lm("global").save("model")
    damage(Path("model"))
    with pytest.raises(BLTError, match=message):
        blt.load("model")


@pytest.mark.parametrize("folder", ["run", "run/model"])
def test_folders_of_format_version_1_load(folder):
    expected, lm = read_json(VERSION_1 / "expected.json"), blt.load(VERSION_1 / folder)
    assert [len(patch) for patch in lm.patches(expected["text"])] == expected["patch_lengths"]
    assert lm.log_probs(expected["text"]).tolist() == pytest.approx(expected["log_probs"], abs=1e-4)


def test_a_run_of_format_version_1_resumes_to_the_same_end():
    shutil.copytree(VERSION_1, ".", dirs_exist_ok=True)
    expected = read_json("run/metrics.json")
    Path("run/metrics.json").unlink()
    commands.blt(*read_json("expected.json")["command"])
    assert read_json("run/metrics.json")["valid_bpb"] == pytest.approx(expected["valid_bpb"], abs=1e-3)
    assert read_json("run/metrics.json")["train_bytes"] == expected["train_bytes"]


def test_a_byte_store_of_format_version_1_opens():
    from blt.data.store import ByteStore, Shard

    folder = VERSION_1 / "shard"
    store = ByteStore.of(
        [Shard.open(folder / "train", read_json(folder / "manifest.json"), False, pytest.fail)]
    )
    assert [bytes(each.data) for each in store.documents()] == [(VERSION_1 / "data.txt").read_bytes()]
