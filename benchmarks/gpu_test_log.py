"""A pytest plugin that writes each test's outcome down at once, and leaves out the tests that have one already."""

import json
import os
from pathlib import Path
from typing import Any

_DONE = "GPU_TESTS_DONE"
_file: Path | None = None


def outcomes(file: Path) -> dict[str, dict[str, str]]:
    """The latest for each test. One that was cut off is still "running"."""
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return {entry.pop("test"): entry for entry in map(json.loads, lines)}


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--outcomes", type=Path)
    parser.addoption("--first", type=int, help="only so many tests")


def pytest_configure(config: Any) -> None:
    global _file
    if not hasattr(config, "workerinput"):
        _file = config.getoption("outcomes")
        # All of xdist's workers must collect the same tests, also one that starts late.
        done = [test for test, entry in outcomes(_file).items() if entry["outcome"] != "running"]
        os.environ[_DONE] = json.dumps(done)


def pytest_collection_modifyitems(config: Any, items: list[Any]) -> None:
    done = set(json.loads(os.environ[_DONE]))
    wanted = [each for each in items if each.get_closest_marker("gpu")][: config.getoption("first")]
    items[:] = [each for each in wanted if each.nodeid not in done]


def pytest_runtest_logstart(nodeid: str) -> None:
    _write(nodeid, "running")


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" or not report.passed:
        _write(report.nodeid, report.outcome, report.longreprtext)


def pytest_collectreport(report: Any) -> None:
    if report.failed:
        _write(report.nodeid, "failed", report.longreprtext)


def _write(test: str, outcome: str, details: str = "") -> None:
    if _file:
        with _file.open("a") as stream:
            print(json.dumps({"test": test, "outcome": outcome, "details": details[-4000:]}), file=stream)
        if outcome == "failed":
            print(f"\nFAILED {test}", flush=True)
