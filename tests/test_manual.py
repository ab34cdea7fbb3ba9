"""Runs the README, the tutorial and the how-to pages as they are written, block by block and at toy size."""

import gzip
import io
import json
import math
import random
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import time
from http.client import HTTPConnection
from pathlib import Path

import pytest

import blt
from tests import commands, llamas
from tests.commands import ROOT, read_json
from tests.ports import free_port
from tests.test_labels import sentences, texts, written

pytestmark = pytest.mark.slow

# Any other command must run.
NOT_RUN = {
    "make test",
    "python3 -m venv .venv",
    "source .venv/bin/activate",
    "pip install --constraint constraints.txt --editable .",
}
STEPS = 4
TOY = {
    "train": (
        f"trainer.max_steps={STEPS}",
        "trainer.batch_bytes=2048",
        "trainer.valid_bytes=2048",
        "trainer.final_valid_bytes=2048",
        "trainer.accelerator=cpu",
        "model.ngrams.rows=101",
        "entropy.max_steps=20",
        "entropy.batch_bytes=1024",
    ),
    "generate": ("max_new_bytes=24", "allow_eos=false"),
    "chat": ("max_new_bytes=24", "allow_eos=false"),
}


def blocks(page, until="\0"):
    found = re.findall(
        r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text().partition(until)[0], re.DOTALL | re.MULTILINE
    )
    assert {language for language, _ in found} <= {"bash", "python", "text"}
    return found


def commands_of(script):
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words == ["make", "quickstart"]:
            (recipe,) = re.findall(r"^quickstart:.*\n((?:\t.*\n)+)", (ROOT / "Makefile").read_text(), re.M)
            yield from commands_of(recipe.replace("$(BIN)/", "").replace("$(ARGS)", "data.path=my_text"))
        elif words and " ".join(words) not in NOT_RUN:
            yield words


def completion_from_server(arguments):
    port, log = free_port(), Path("server.log")
    with log.open("w") as output:
        command = [sys.executable, "-m", "blt", "serve", *arguments, "host=127.0.0.1", f"port={port}"]
        server = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 120
        while f"http://127.0.0.1:{port}/v1" not in log.read_text():
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        body = {"model": "blt", "prompt": "def ", "max_tokens": 8, "allow_eos": False}
        connection = HTTPConnection("127.0.0.1", port, timeout=60)
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        reply = json.load(connection.getresponse())
        connection.close()
        return reply
    finally:
        server.kill()
        server.wait()


class Reader:
    """Follows a page. Commands run in this process, which spares each the imports."""

    def __init__(self, monkeypatch, capsys):
        self.monkeypatch, self.capsys = monkeypatch, capsys
        self.printed, self.transcript, self.names = {}, "", {}
        train = blt.train
        monkeypatch.setattr(blt, "train", lambda *keys, **more: train(*keys, *TOY["train"], **more))

    def follow(self, page, until="\0"):
        for language, text in blocks(page, until):
            if language == "python":
                exec(text, self.names)
                self.note("python")
            elif language == "bash":
                for words in commands_of(text):
                    self.run(*words)

    def run(self, program, name, *arguments):
        assert program in ("blt", "python"), f"The test does not know how to run {program}."
        verb = name.removesuffix(".py")
        arguments = (*arguments, *TOY.get(verb, ()))
        self.monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))
        if verb == "serve":
            print(json.dumps(completion_from_server(arguments)))
        elif program == "blt":
            commands.blt(verb, *arguments)
        else:
            self.monkeypatch.setattr(sys, "argv", [name, *arguments])
            runpy.run_path(str(ROOT / name), run_name="__main__")
        self.note(verb)

    def note(self, verb):
        out, err = self.capsys.readouterr()
        self.printed.setdefault(verb, []).append(out)
        self.transcript += err + out


@pytest.fixture
def reader(corpus, monkeypatch, capsys):
    shutil.copytree(corpus, "my_text")
    return Reader(monkeypatch, capsys)


def assert_trained(run):
    assert (run / "entropy_lm/model/model.safetensors").exists()
    assert (run / "blt/model/model.safetensors").exists()
    metrics = read_json(run / "blt/metrics.json")
    assert metrics["steps"] == STEPS
    assert metrics["valid_bpb"] < math.log2(260)
    return metrics


def form(line):
    return re.sub(r"[\d.,]*\d|[\s│…]", "", line)


def is_sample(printed):
    """24 bytes, less a character that they cut short, and a newline."""
    return printed.endswith("\n") and 21 <= len(printed.encode()) - 1 <= 24


def test_the_readme(reader):
    # A folder of that name takes the place of the model on the hub.
    llamas.saved("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct")
    reader.follow("README.md")

    runs = sorted(Path("outputs/blt").iterdir())
    assert len(runs) == 3  # The quickstart, the reader's own text, and from Python.
    for run in runs:
        assert_trained(run)
    assert reader.names["lm"].patches("Any text") == blt.load(runs[-1]).patches("Any text")

    # The page's output has the form of what the commands print. Figures, boundaries and samples differ.
    log, shown = (text for language, text in blocks("README.md") if language == "text")
    for line in [*log.splitlines(), *shown.partition("…")[0].splitlines()]:
        assert form(line) in form(reader.transcript)
    assert "│" in reader.printed["patch"][0]
    assert [is_sample(each) for each in reader.printed["generate"]] == [True, True]

    (reply,) = map(json.loads, reader.printed["serve"])
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (8, "length")
    (answer,) = reader.printed["chat"]
    assert answer.strip()


def test_the_tutorial(reader):
    reader.follow("docs/tutorial.md")

    (smoke,) = Path("outputs/blt").iterdir()
    assert (smoke / "blt/model/model.safetensors").exists()
    first, second = (assert_trained(Path("outputs", name)) for name in ("first", "second"))
    assert first["valid_bpb"] == second["valid_bpb"]  # "The same from Python"

    patches = blt.load("outputs/first").patches("It was a dark and stormy night.")
    assert "│".join(each.decode() for each in patches) in reader.printed["patch"][0]
    (scores,) = Path("outputs/eval").rglob("*.json")
    assert f"{read_json(scores)['bpb']:.3f}" in reader.printed["eval"][0]
    assert is_sample(reader.printed["generate"][0])
    assert float(reader.printed["python"][0].splitlines()[0]) == second["valid_bpb"]


def test_the_page_on_conversion(reader, monkeypatch):
    llamas.saved("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.setitem(TOY, "train", (*TOY["train"][:5], "model.context=128"))
    monkeypatch.setitem(TOY, "eval", ("context=128", "max_bytes=1024"))
    # The rest repeats these commands on real data.
    page = (ROOT / "docs/conversion.md").read_text().partition("## Figures")[0]
    for script in re.findall(r"```bash\n(.*?)```", page, re.S):
        for words in commands_of(script.replace("patch_size=5.3", "patch_size=2.5")):
            reader.run(*words)

    assert is_sample(reader.printed["generate"][0])
    assert "│" in reader.printed["patch"][0]
    assert json.loads(reader.printed["serve"][0])["usage"]["completion_tokens"] == 8
    assert "random_case" in reader.printed["eval"][0]
    assert read_json("outputs/bytes/blt/metrics.json")["steps"] == STEPS
    assert (
        blt.load("outputs/bytes").patch_size < 2.2 < blt.load(next(Path("outputs/blt").iterdir())).patch_size
    )


def test_the_page_on_labels(reader, trained, monkeypatch):
    monkeypatch.setitem(TOY, "train", TOY["train"][:5])
    shutil.copytree(trained, "outputs/first")
    for name in ("train.csv", "test.csv"):
        Path(name).write_text(
            "text,category\n" + "".join("{text},{label}\n".format_map(each) for each in texts()), "utf-8"
        )
    written(sentences(), "tags.jsonl")
    reader.follow("docs/labels.md", until="## Figures")

    assert "macro F1" in reader.printed["eval"][0]
    assert len(Path("labels.jsonl").read_text().splitlines()) == len(texts())
    assert len(json.loads(reader.printed["predict"][1])["tags"]) == 2


def test_the_page_on_dna(reader, monkeypatch):
    monkeypatch.setitem(TOY, "generate", ())
    bases = "".join(random.Random(0).choices("ACGT", k=70_000))
    Path("genome.fna.gz").write_bytes(
        gzip.compress("\n".join([">one", *re.findall(".{70}", bases)]).encode())
    )
    reader.follow("docs/dna.md")

    assert re.fullmatch("[ACGT]{120}\n", reader.printed["generate"][0])
    stops = [each in ("TAA", "TAG", "TGA") for each in re.findall("...", reader.names["gene"])]
    assert stops == [False] * 31 + [True]
