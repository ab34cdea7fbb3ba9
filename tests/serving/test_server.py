"""The server, through the clients that people use."""

import json
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import httpx
import openai
import pytest
import torch

import blt
from blt.evaluation.tasks import TaskChoice, Tasks
from blt.serving.app import Service
from blt.serving.bodies import Limits
from blt.serving.server import Server
from blt.serving.worker import Worker
from tests import zoo
from tests.cluster.slurm import until
from tests.commands import FIXTURES, ROOT, read_json, refusal

LIMITS = Limits(max_body_bytes=10_000, max_prompt_bytes=1000, max_tokens=10**6, max_queue=8)
ENDLESS = {"prompt": "a", "max_tokens": 10**6, "allow_eos": False}


@contextmanager
def serving(lm, rows=4, limits=LIMITS, api_key=None):
    server = Server(Service(Worker(blt.Engine(lm, rows), lm.patcher), "blt", limits, api_key))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with httpx.Client(base_url=url, trust_env=False) as http:
                yield http
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def http():
    with serving(zoo.lm("global")) as client:
        yield client


def posted(http, body, cut=0):
    """The socket of a client that has sent a request, but for its last `cut` bytes, and has read nothing."""
    client, text = socket.socket(), json.dumps(body)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", http.base_url.port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: {len(text)}"
    client.sendall(f"{head}\r\n\r\n{text[: len(text) - cut]}".encode())
    return client


def official(http, key="none"):
    return openai.OpenAI(base_url=str(http.base_url.join("/v1")), api_key=key, max_retries=0)


@pytest.fixture(scope="module")
def complete(http):
    client = official(http)
    return lambda **options: client.completions.create(model="blt", **options)


def test_the_official_client_gets_the_text_of_generate(http, complete):
    options, prompts = {"seed": 3, "temperature": 0.8, "top_p": 0.9, "stop": ["a", "e"]}, ["The fer", "字"]
    expected = zoo.lm("global").complete(
        [each for each in prompts for _ in range(2)], 40, min_p=0.01, **options
    )
    answer = complete(prompt=prompts, max_tokens=40, n=2, extra_body={"min_p": 0.01}, **options)
    assert [(each.index, each.text) for each in answer.choices] == [
        *enumerate(each.text for each in expected)
    ]
    assert [each.finish_reason for each in answer.choices] == [
        each.finish_reason.replace("eos", "stop") for each in expected
    ]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (
        10,
        sum(each.new_bytes for each in expected),
    )
    assert (
        [each.id for each in official(http).models.list()]
        == [official(http).models.retrieve("blt").id]
        == ["blt"]
    )


@pytest.mark.parametrize("echo", [False, True])
def test_a_stream_adds_up_to_the_whole_answer(complete, echo):
    options = {"prompt": ["字 a", ""], "max_tokens": 30, "seed": 1, "logprobs": 2, "echo": echo}
    whole = complete(**options)
    *chunks, last = complete(**options, stream=True, stream_options={"include_usage": True})
    assert last.usage == whole.usage
    for choice in whole.choices:
        parts = [each.choices[0] for each in chunks if each.choices[0].index == choice.index]
        assert len(parts) > 5
        assert "".join(each.text for each in parts) == choice.text
        assert [each.finish_reason for each in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for key in ("tokens", "text_offset"):
            assert [value for each in parts for value in getattr(each.logprobs, key)] == getattr(
                choice.logprobs, key
            )


@pytest.mark.parametrize("name", ["global", "token_lm"])
def test_echo_gives_the_log_probabilities_of_a_prompt_past_the_context(name):
    lm, prompt = zoo.lm(name), zoo.PROSE[:100].decode()
    with serving(lm) as http:
        (choice,) = (
            official(http)
            .completions.create(model="blt", prompt=prompt, max_tokens=0, echo=True, logprobs=3)
            .choices
        )
    found = choice.logprobs
    assert (choice.text, choice.finish_reason) == (prompt, "length")
    assert found.token_logprobs == pytest.approx(lm.log_probs(prompt).tolist(), abs=1e-4)
    assert all(
        top[token] == value
        for token, value, top in zip(found.tokens, found.token_logprobs, found.top_logprobs, strict=True)
    )
    start = prompt.index("字")
    assert found.tokens[start : start + 4] == [r"bytes:\xe5", r"bytes:\xad", r"bytes:\x97", " "]
    assert found.text_offset[start - 1 : start + 4] == [start - 1, start, start, start, start + 1]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"prompt": "a" * 1001}, 400, "at most 1,000 bytes"),
        ({"prompt": ["a" * 600] * 2}, 400, "at most 1,000 bytes"),
        ({"prompt": "a" * 10_000}, 413, "at most 10,000 bytes"),
        ({"max_tokens": 10**6 + 1}, 400, "max_tokens"),
        ({"max_tokens": -1}, 400, "max_tokens"),
        ({"prompt": "a" * 501, "n": 2, "echo": True}, 400, "each counts n times"),
        ({"max_tokens": 10**6, "logprobs": 2}, 400, "at most 2,000,000 log-probabilities"),
        ({"prompt": [*[5] * 3000, "a"]}, 400, "prompt must be a text, a list of ids, or a list of either."),
        ({"stop": [0] * 2000}, 400, "stop must be a text, or a list of at most 16."),
        ({"n": 100, "prompt": ["a", "b"]}, 400, "1 to 128"),
        ({"prompt": []}, 400, "1 to 128"),
        ({"prompt": [260]}, 400, "byte's value"),
        ({"prompt": None}, 400, "prompt"),
        ({"prompt": "\ud800"}, 400, "The body"),
        ({"temperature": -1}, 400, "temperature"),
        ({"temperature": float("nan")}, 400, "not valid JSON"),
        ({"stop": "a" * 257}, 400, "stop"),
        ({"logprobs": 21}, 400, "logprobs"),
        ({"presence_penalty": 1}, 400, "This server does not support presence_penalty. Leave it out."),
        ({"top_q": 1}, 400, "top_q"),
        ({"model": "other"}, 404, "'blt'"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(http, body, status, cause):
    content = json.dumps({"prompt": "a"} | body)
    answer = http.post("/v1/completions", content=content, headers={"Content-Type": "application/json"})
    assert (answer.status_code, cause in answer.json()["error"]["message"]) == (status, True), answer.text


def test_a_body_is_refused_whatever_its_header_says(http):
    def post(content, kind="application/json"):
        return http.post("/v1/completions", content=content, headers={"Content-Type": kind}).status_code

    assert post(iter([b" " * 6000] * 2)) == 413
    assert post(b'{"prompt": "\xff"}') == post(b"[" * 5000) == post(b"") == 400
    assert post(b'{"prompt": "a"}', "text/plain") == 415


def test_a_key_guards_all_but_the_health_route():
    with serving(zoo.lm("space"), api_key="sesame") as http:
        with pytest.raises(openai.AuthenticationError):
            official(http, "wrong").models.list()
        assert {
            http.post(path, json={"prompt": "a"}).status_code for path in ("/v1/completions", "/tokenize")
        } == {401}
        assert http.get("/health").json()["status"] == "ok"
        assert official(http, "sesame").completions.create(model="blt", prompt="a", max_tokens=1).choices


@pytest.mark.parametrize("streams", [False, True])
def test_a_full_queue_is_a_503_and_a_client_that_hangs_up_frees_its_row(streams):
    def load():
        state = http.get("/health").json()
        return state["running"], state["queued"]

    limits = replace(LIMITS, max_queue=1, max_stall_seconds=60)
    with serving(zoo.lm("space"), rows=2, limits=limits) as http:
        with ExitStack() as clients:
            for _ in range(3):
                clients.enter_context(posted(http, ENDLESS | {"stream": streams}))
            until(lambda: load() == (2, 1), seconds=20)
            assert http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
        until(lambda: load() == (0, 0), seconds=20)
        assert http.post("/v1/completions", json={"prompt": "a", "n": 3, "max_tokens": 2}).status_code == 200


def test_a_failed_step_is_an_error_for_its_clients_and_the_server_goes_on():
    lm = deepcopy(zoo.lm("space"))
    weight = lm.model.decoder.norm.weight.data
    with serving(lm) as http:
        create = official(http).completions.create
        weight[0] = torch.nan
        for options in ({}, {"stream": True}, {"echo": True, "logprobs": 0}):
            with pytest.raises(openai.APIError, match="Generation failed"):
                list(create(model="blt", prompt="a", **options))
        weight[0] = 1
        assert create(model="blt", prompt="a", max_tokens=9, seed=0).choices[0].text == lm.generate(
            "a", 9, seed=0
        )


@pytest.mark.slow
def test_the_harness_gets_the_scores_of_eval(http, monkeypatch, tmp_path):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    from blt.evaluation.harness import HarnessModel

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "hf")
    lm, words = zoo.lm("global"), zoo.PROSE.decode().split()
    remote = LocalCompletionsAPI(
        base_url=str(http.base_url.join("/v1/completions")), model="blt", batch_size=2
    )
    rows = [
        {"query": " ".join(words[n : n + 4]), "choices": words[n + 4 : n + 7], "gold": n % 3}
        for n in range(12)
    ]
    Path("quiz.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tasks = Tasks([TaskChoice("quiz.jsonl", 2)], False)
    assert tasks.scores_of(remote, None) == tasks.run(lm, None, None)

    def ask(model, kind, *arguments):
        return getattr(model, kind)([Instance(kind, {}, each, 0) for each in arguments])

    own, likeliest = HarnessModel(lm), lm.generate(b"a", 1, temperature=0).decode("latin-1")
    pairs = [("", "The 字"), ("The", " fer"), ("a", likeliest)]
    for found, expected in zip(*(ask(each, "loglikelihood", *pairs) for each in (remote, own)), strict=True):
        assert found == (pytest.approx(expected[0], abs=1e-4), expected[1])
    text = (zoo.PROSE.decode(),)
    assert ask(remote, "loglikelihood_rolling", text) == pytest.approx(
        ask(own, "loglikelihood_rolling", text), abs=1e-3
    )
    texts = [
        ask(model, "generate_until", ("The", {"until": ["\n"], "max_gen_toks": size}))
        for model, size in ((remote, 20), (own, 5))
    ]
    assert texts[0] == texts[1]


def test_the_command_refuses_a_port_in_use(http, capsys):
    assert "Cannot listen on 127.0.0.1" in refusal(capsys, "serve", f"port={http.base_url.port}")
    assert "api_key is empty" in refusal(capsys, "serve", "api_key=")


@pytest.mark.slow
def test_many_clients_of_the_command_get_right_replies_while_some_hang_up():
    keys = ["--checkpoint", FIXTURES / "format-1/run", "--seconds=10", "--output=result.json"]
    subprocess.run([sys.executable, ROOT / "benchmarks/serving.py", *keys], check=True)
    result = read_json("result.json")
    assert result["replies"].keys() == {"right", "hung_up"}
    assert result["rows_in_use_afterwards"] == 0


def test_constraints_and_biases_are_those_of_generate(http, complete):
    lm, schema = (
        zoo.lm("global"),
        {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3},
    )
    for asked, own in (
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}},
            {"json_schema": schema},
        ),
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        ({"regex": "[é字]{3}"}, {"regex": "[é字]{3}"}),
        ({"choices": ["yes", "no"]}, {"choices": ["yes", "no"]}),
        ({"logit_bias": {"101": 100}}, {"logit_bias": {101: 100}}),
    ):
        (choice,) = complete(prompt="a", max_tokens=30, seed=0, extra_body=asked).choices
        assert choice.text == lm.complete("a", 30, seed=0, **own).text != lm.generate("a", 30, seed=0)
    for asked, cause in (
        ({"regex": "("}, "unclosed"),
        ({"suffix": "a"}, "fill_in"),
        ({"response_format": {"type": "json_schema"}}, "schema"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            complete(prompt="a", extra_body=asked)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_embeddings_are_ours_at_unit_length(http, options):
    create, texts = official(http).embeddings.create, ["The ferry", "字", "a" * 47]
    answer = create(model="blt", input=texts, **options)
    expected = torch.nn.functional.normalize(zoo.lm("global").embed(texts))
    torch.testing.assert_close(torch.tensor([each.embedding for each in answer.data]), expected)
    assert ([each.index for each in answer.data], answer.usage.prompt_tokens) == ([0, 1, 2], 59)
    for asked, cause in (
        ({"input": ""}, "empty"),
        ({"input": "a" * 48}, "at most 47"),
        ({"input": "a", "dimensions": 3}, "dimensions"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            create(model="blt", **asked)
