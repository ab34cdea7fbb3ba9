"""No client holds up another. `benchmarks/serving_under_strain.py` measures by how much."""

import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import httpx
import pytest

import blt
from tests import llamas, zoo
from tests.cluster.slurm import until
from tests.ports import free_port
from tests.serving.test_server import ENDLESS, LIMITS, posted, serving

HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 6, "temperature": 0}


def running(http):
    return http.get("/health").json()["running"]


def test_requests_of_many_choices_leave_a_row_for_the_next():
    with serving(zoo.lm("space"), rows=16) as http, ExitStack() as clients:
        for _ in range(3):
            clients.enter_context(posted(http, ENDLESS | {"n": 128}))
        until(lambda: running(http) + http.get("/health").json()["queued"] == 3 * 128, seconds=20)
        answer = http.post("/v1/completions", json={"prompt": "a", "max_tokens": 9, "seed": 0})
        assert answer.json()["choices"][0]["text"] == zoo.lm("space").generate("a", 9, seed=0)


def test_a_client_that_stops_reading_or_sending_is_dropped():
    with serving(zoo.lm("space"), limits=replace(LIMITS, max_stall_seconds=0.2, max_log_probs=10**9)) as http:
        with posted(http, ENDLESS | {"stream": True, "logprobs": 20}):
            until(lambda: running(http) == 1, seconds=20)
            until(lambda: running(http) == 0, seconds=60)
        with posted(http, ENDLESS, cut=5) as client:
            assert client.recv(12) == b"HTTP/1.1 408"


@pytest.mark.slow
def test_a_connection_with_no_request_is_closed():
    with (
        serving(zoo.lm("space"), limits=replace(LIMITS, max_stall_seconds=0.2)) as http,
        socket.create_connection(("127.0.0.1", http.base_url.port), timeout=60) as client,
    ):
        client.sendall(b"POST /v1/")
        assert client.recv(1) == b""


def test_a_long_echo_is_scored_between_the_steps_of_others(monkeypatch):
    lm, events, step = zoo.lm("space"), [], blt.Engine.step
    monkeypatch.setattr(blt.Engine, "step", lambda self: events.append("step") or step(self))
    monkeypatch.setattr(
        lm.model, "run", lambda batch, run=lm.model.run: events.append("window") or run(batch)
    )
    prompt = "The ferry left. " * 62
    with serving(lm) as http, posted(http, ENDLESS):
        until(lambda: running(http) == 1, seconds=20)
        body = {"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 20}
        (choice,) = http.post("/v1/completions", json=body, timeout=60).json()["choices"]
    assert events.count("window") > 30
    assert "window window" not in " ".join(events)
    assert (choice["text"], choice["finish_reason"]) == (prompt, "length")
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(lm.log_probs(prompt).tolist(), abs=1e-4)


def test_values_that_change_nothing_are_accepted_and_a_chat_past_the_context_is_not():
    llamas.saved("smollm2")
    neutral = {
        "metadata": {"a": "b"},
        "service_tier": "auto",
        "safety_identifier": "a",
        "prompt_cache_key": "a",
    }
    neutral |= {"tool_choice": "auto", "tools": [], "stop": "", "audio": None, "presence_penalty": 0.0}
    with serving(blt.load("llama")) as http:

        def reply(**options):
            answer = http.post("/v1/chat/completions", json=HELLO | options).json()
            return answer["error"]["message"] if "error" in answer else answer["choices"][0]["message"]

        assert (
            reply() == reply(**neutral) == reply(temperature=1, top_p=0) == reply(top_k=0) == reply(top_k=-1)
        )
        assert reply()["role"] == "assistant"
        assert reply(tool_choice="required") == "This server does not support tool_choice. Leave it out."
        assert "context holds 512" in reply(messages=[{"role": "user", "content": "字" * 200}])


@pytest.mark.slow
def test_a_signal_ends_long_requests_with_an_error_and_one_line():
    zoo.lm("space").save("model")
    keys = ["checkpoint=model", f"port={(port := free_port())}", "limits.max_tokens=1000000"]
    server = subprocess.Popen(
        [sys.executable, "-m", "blt", "serve", *keys], stderr=subprocess.PIPE, text=True
    )
    try:
        assert "Serving" in server.stderr.readline()
        http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)
        with http, ThreadPoolExecutor() as pool:
            asked = [
                pool.submit(http.post, "/v1/completions", json=ENDLESS | {"stream": each})
                for each in (False, True)
            ]
            until(lambda: running(http) == 2, seconds=60)
            server.send_signal(signal.SIGTERM)
            whole, stream = (each.result() for each in asked)
        assert whole.status_code == 503
        assert whole.json() == json.loads(stream.text.rpartition("data: ")[2])
        assert whole.json()["error"]["message"] == "The server is shutting down."
        assert (
            server.communicate(timeout=60)[1]
            == "Shutting down: 2 requests had not finished, and were ended.\n"
        )
    finally:
        server.kill()
