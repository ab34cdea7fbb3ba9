"""Models from the hub: revisions, failures, and which of those skip a test."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

import blt
from tests import commands, zoo
from tests.hub import skipped_if_refused
from tests.ports import free_port


@pytest.mark.parametrize(
    ("status", "outcome"), [(403, pytest.skip.Exception), (404, pytest.skip.Exception), (400, blt.BLTError)]
)
def test_only_a_refusal_skips(status, outcome, monkeypatch, tmp_path):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = {"ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_CACHE": str(tmp_path)}).items():
            monkeypatch.setattr(constants, name, value)
        with pytest.raises(outcome, match="someone/model"), skipped_if_refused("someone/model"):
            blt.load("someone/model")
        server.shutdown()


def test_a_hub_that_cannot_be_reached_is_not_said_to_lack_the_model(monkeypatch, tmp_path):
    settings = {"ENDPOINT": f"http://127.0.0.1:{free_port()}", "HF_HUB_OFFLINE": False}
    for name, value in (settings | {"HF_HUB_CACHE": str(tmp_path)}).items():
        monkeypatch.setattr(constants, name, value)
    with pytest.raises(blt.BLTError, match=r"downloading it from the hub failed: .*refused"):
        blt.load("someone/model")


def test_a_revision_pins_a_model_and_the_run_records_its_commit(corpus, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    (refs := tmp_path / "models--someone--model/refs").mkdir(parents=True)
    for branch, commit, name in (("main", "a" * 40, "byte_lm"), ("v1", "b" * 40, "space")):
        zoo.lm(name).save(refs.parent / "snapshots" / commit)
        (refs / branch).write_text(commit)
    assert [blt.load(f"someone/model{at}").model.config.kind for at in ("", "@v1")] == ["byte_lm", "blt"]
    commands.train(corpus, "init_from=someone/model@v1", "stage=blt", "trainer.max_steps=1")
    assert commands.read_json("run/run.json")["hub_commits"] == {"someone/model@v1": "b" * 40}
