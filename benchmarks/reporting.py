"""How the time of `blt report` grows with the number of runs. Each is a copy of one smoke run, at another rate."""

import contextlib
import io
import shutil
import tempfile
import time
from pathlib import Path

import harness

import blt
from blt.io.files import read_json, write_record


def main():
    arguments, seconds = harness.parser(__doc__).parse_args(), {}
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(io.StringIO()):
        keys = (
            "experiment=smoke",
            "stage=blt",
            "patcher=space",
            f"run_dir={name}/run",
            f"cache_dir={name}/cache",
        )
        run = blt.train(*keys).folder
        for count in (1, 10, 100):  # The first pays for imports and fonts.
            for number in range(1, count + 1):
                copy = Path(name, str(count), str(number))
                shutil.copytree(run, copy, ignore=shutil.ignore_patterns("checkpoints", "model", "best"))
                record = read_json(copy / "run.json")
                record["config"]["optimizer"]["lr"] = number / 1e4
                record["config"]["overrides"].append(f"optimizer.lr={number / 1e4}")
                write_record(copy / "run.json", record)
            start = time.perf_counter()
            harness.command("report", f"runs={name}/{count}", f"output={name}/report")
            seconds[count] = time.perf_counter() - start
    results = {
        "seconds_for_10": seconds[10],
        "seconds_for_100": seconds[100],
        "ratio": seconds[100] / seconds[10],
    }
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
