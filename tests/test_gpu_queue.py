"""`make gpu`, on the simulated GPU."""

import os
import shlex
import signal
import subprocess
import sysconfig
import time
import venv
from collections import Counter
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests import simulated_gpu
from tests.commands import ROOT, read_json


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


def python_with_only(names):
    """One that has these packages and what they require, as links to ours."""
    venv.create("bare", symlinks=True)
    packages, seen = Path(sysconfig.get_path("purelib", vars={"base": Path("bare").absolute()})), set()
    wanted = [Requirement(name) for name in names]
    while wanted:
        requirement = wanted.pop()
        found = distribution(requirement.name)
        for extra in {"", *requirement.extras} - {extra for name, extra in seen if name == found.name}:
            seen.add((found.name, extra))
            needs = map(Requirement, found.requires or ())
            wanted += [each for each in needs if not each.marker or each.marker.evaluate({"extra": extra})]
    for name in {name for name, _ in seen}:
        found = distribution(name)
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(found.locate_file(top))
    return Path("bare/bin/python").absolute()


def has_progressed(process, has_happened):
    while process.poll() is None and not has_happened():
        time.sleep(0.1)
    return process.poll() is None


@pytest.mark.slow
def test_all_parts_run_at_toy_size_through_kills_with_only_the_listed_packages(corpus):
    if obstacle := simulated_gpu.obstacle():
        pytest.skip(obstacle)
    packages = import_module("gpu_packages")
    python, here = python_with_only([*packages.OF_THE_MACHINE, *packages.AS_WHEELS]), Path.cwd()
    assert subprocess.run([python, "-c", "import datasets"], capture_output=True).returncode
    options = shlex.join(["--toy", f"--folder={here}/work"])
    command = [
        "make",
        "-C",
        ROOT,
        "gpu",
        f"PYTHON={python}",
        f"OUT={here}/out",
        f"CORPUS={corpus}",
        f"ARGS={options}",
    ]
    # Compiling has tests of its own.
    environment = simulated_gpu.environment() | {"TORCHDYNAMO_DISABLE": "1"}
    log, first_run = Path("work/tests_models/outcomes.jsonl"), Path("work/study_boundaries/runs")

    for has_happened in (
        lambda: log.exists() and "passed" in log.read_text(),
        lambda: any(first_run.glob("**/metrics.json")),
    ):
        process = subprocess.Popen(command, env=environment, process_group=0)
        assert has_progressed(process, has_happened)
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    before = read_json("out/results.json")
    assert (before["study_boundaries"]["status"], "study_scaling" in before) == ("unfinished", False)
    finished = {file: file.read_bytes() for file in first_run.glob("**/metrics.json")}
    subprocess.run(command, env=environment, check=True)

    results = read_json("out/results.json")
    parts = import_module("gpu_parts").all_parts(here, "", toy=False)
    assert {name: each["status"] for name, each in results.items()} == {part.name: "done" for part in parts}
    assert list(results) == [part.name for part in parts]
    assert all(results[name] == each for name, each in before.items() if each["status"] == "done")
    assert finished == {file: file.read_bytes() for file in finished}
    assert Counter('"passed"' in line for line in log.read_text().splitlines())[True] == 2
    assert results["tests_training"]["counts"] == {"passed": 2}
    assert results["utilisation_compiled"]["blt_smoke"]["compiled"]["utilisation"] > 0
    assert results["generation_one_sequence"]["cuda_graphs"]["small"]["bytes_per_second"] > 0
    assert len(results["study_scaling"]["runs"]) == 2
    assert list(Path("work/study_scaling/report").iterdir())


_TESTS = """
import pathlib, time, pytest
pytestmark = pytest.mark.gpu
def test_good():
    with pathlib.Path(__file__).with_name("count").open("a") as file:
        file.write(".")
def test_bad():
    assert 2 + 2 == 5
def test_endless():
    time.sleep(600)
"""


@pytest.mark.slow
def test_failing_and_hanging_tests_are_named_and_none_runs_twice(monkeypatch):
    queue_module, parts = import_module("gpu_queue"), import_module("gpu_parts")
    monkeypatch.setattr(queue_module, "TURN_SECONDS", 15)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    Path("pytest.ini").touch()
    (file := Path("test_own.py").absolute()).write_text(_TESTS)
    queue, part = queue_module.Queue(Path.cwd(), None), parts.Tests("own", Path.cwd(), [file], [])
    for status in ("unfinished", "failed"):
        queue.take_turn(part, 15)
        found = read_json("results.json")["own"]
        assert (found["status"], list(found["running"])) == (status, ["test_own.py::test_endless"])
        assert "2 + 2" in found["failed"]["test_own.py::test_bad"]
    assert Path("count").read_text() == "."


def test_a_missing_package_is_named_before_any_work(monkeypatch):
    packages = import_module("gpu_packages")
    monkeypatch.setattr(packages, "WHEELS", Path("none"))
    monkeypatch.setattr(packages, "OF_THE_MACHINE", ("torch", "absent-package"))
    with pytest.raises(SystemExit, match=r"lacks absent-package\. .*make gpu-wheels"):
        packages.provide(Path("packages"))
