"""Which answers of the hub skip a test that downloads a model."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

import blt
from tests.hub import skipped_if_refused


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
