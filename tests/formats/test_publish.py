"""Model cards, and `blt publish` against a local stand-in for the hub."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

import blt
from blt.cli.publish import _refuse_local_paths
from tests import commands, llamas, zoo
from tests.commands import read_json, refusal
from tests.formats.stand_in_model_hub import TOKEN, running


def snippets(card):
    return "".join(re.findall("```python\n(.*?)```", card, re.DOTALL))


def test_a_runs_models_have_true_cards_that_run(trained, corpus, monkeypatch, capsys):
    scores = {
        "model": read_json(trained / "blt/metrics.json")["valid_bpb"],
        "best": read_json(trained / "blt/best/config.json")["best"]["valid_bpb"],
    }
    for name, score in scores.items():
        card = (trained / "blt" / name / "README.md").read_text()
        assert f"| Held-out bits per byte | {score:.3f} |" in card
        assert f"| {read_json(trained / 'blt/metrics.json')['parameters']:,} |" in card
        assert "| Training data | Local files (" in card
        assert ModelCard(card).data.license == "unknown"
        assert not any(each in card for each in (str(trained.parents[1]), corpus.name))
        monkeypatch.chdir(trained / "blt" / name)
        exec(snippets(card), {})
    assert capsys.readouterr().out


def test_a_model_saved_from_python_claims_no_scores(trained):
    blt.load(trained).save("saved")
    assert "| Training data and scores | Not recorded |" in Path("saved/README.md").read_text()


def test_a_tokenizers_path_stays_at_home(corpus, tmp_path):
    zoo.tokenizer().save(str(tmp_path / "secret.json"))
    commands.train(corpus, "stage=blt", "patcher=subword", f"patcher.tokenizer={tmp_path / 'secret.json'}")
    assert "secret" in Path("run/model/config.json").read_text()
    commands.blt("export", "checkpoint=run", "output=out")
    assert not any(b"secret" in file.read_bytes() for file in Path("out").iterdir())
    assert blt.load("out").patches("def wrap(text)") == blt.load("run").patches("def wrap(text)")


def test_a_name_that_is_no_repository_is_refused(trained, capsys):
    assert "OWNER/NAME" in refusal(capsys, "publish", f"checkpoint={trained}", "repo=model")


@pytest.mark.slow
def test_an_interrupted_upload_carries_on_and_the_model_loads_by_its_name(trained, tmp_path):
    def python(*arguments, token=TOKEN):
        own = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path / "home"),
            "HF_TOKEN": token,
            "HF_HUB_OFFLINE": "0",
        }
        own |= {"HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        return subprocess.run(
            [sys.executable, *arguments], env=os.environ | own, capture_output=True, text=True
        )

    publish = ("-m", "blt", "publish", f"checkpoint={trained}", "repo=me/model", "license=mit")
    with running() as hub:
        assert "hf auth login" in python(*publish, token="wrong").stderr
        hub.most_objects = 2
        broken = python(*publish, "shard_bytes=100000")
        assert (broken.returncode, hub.files, hub.private) == (1, {}, True)
        assert "again to carry on" in broken.stderr

        hub.most_objects = None
        assert python(*publish, "shard_bytes=100000").returncode == 0
        assert (
            len(hub.received)
            == len({*hub.received})
            == sum(name.endswith(".safetensors") for name in hub.files)
            > 2
        )
        assert not any(
            each.encode() in data for data in hub.files.values() for each in (TOKEN, str(tmp_path.parent))
        )
        card = hub.files["README.md"].decode()
        assert ModelCard(card).data.license == "mit"
        assert "Held-out bits per byte" in card
        same = f"assert lm.log_probs('abc').equal(blt.load({str(trained)!r}).log_probs('abc'))"
        loaded = python("-c", snippets(card) + same)
        assert loaded.returncode == 0, loaded.stderr
        assert 'name = "me/model"' in card

        hub.private = False
        assert "is public" in python(*publish).stderr
        assert python(*publish[:-1], "private=false").returncode == 0
        assert [name for name in hub.files if "safetensors" in name] == ["model.safetensors"]
        assert ModelCard(hub.files["README.md"].decode()).data.license == "mit"


def test_an_export_keeps_what_the_user_has_written_in_the_card(trained, capsys):
    blt.load(trained).save("saved")
    Path("saved/README.md").write_text("---\nlicense: mit\n---\n# Mine\n")
    commands.blt("export", "checkpoint=saved", "output=first", "threshold=1")
    Path("first/README.md").write_text(Path("first/README.md").read_text() + "More of mine.\n")
    commands.blt("export", "checkpoint=first", "output=second")
    card = Path("second/README.md").read_text()
    assert [
        card.count(each) for each in ("license: mit", "# Mine", "More of mine", "## In transformers")
    ] == [1] * 4
    for content, cause in ((b"\xe9", "UTF-8"), (b"---\na: b: c\n---\n", "YAML")):
        Path("saved/README.md").write_bytes(content)
        assert cause in refusal(capsys, "publish", "checkpoint=saved", "repo=me/model")


def test_a_conversion_keeps_its_teachers_licence():
    llamas.saved("llama")
    Path("llama/README.md").write_text("---\nlicense: llama3\n---\n")
    commands.blt("convert", "checkpoint=llama", "output=bytes", "model.ngrams.rows=97")
    commands.blt("export", "checkpoint=llama", "output=out")
    assert [ModelCard.load(Path(each, "README.md")).data.license for each in ("bytes", "out")] == [
        "llama3"
    ] * 2


@pytest.mark.parametrize("path", ["/home/me/a.txt", "../a", "~/a", "C:\\a"])
def test_a_local_path_among_a_classs_options_is_refused(path):
    with pytest.raises(blt.BLTError, match=r"model\.mixer\.files holds"):
        _refuse_local_paths({"model": {"names": ["/a"], "mixer": [{"files": [path]}]}}, "")


def test_a_cached_model_with_no_card_opens_offline(monkeypatch):
    zoo.lm("space").save("cached")
    Path("cached/README.md").unlink()

    def download(repository, revision, allow_patterns):
        if "README.md" in allow_patterns:
            raise ConnectionError("offline")
        return "cached"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert blt.load("me/model").log_probs("abc").equal(zoo.lm("space").log_probs("abc"))
