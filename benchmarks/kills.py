"""Signals runs of both stages at random moments, and checks that each stops and resumes to the unbroken result.

The signals are KILL, TERM and INT, sent to one process of the job or to all, on one rank and on two. Linux only.
"""

import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import cycle, product
from pathlib import Path

import harness
import psutil

from blt.reports.metrics_file import read_rows

STEPS = 12
COMMAND = (
    *("train", "experiment=smoke", "data.path=../text", "run_dir=run", "trainer.progress_bar=false"),
    *(
        f"entropy.max_steps={STEPS}",
        f"trainer.max_steps={STEPS}",
        "trainer.log_every=1",
        "trainer.valid_every=4",
    ),
    *("trainer.checkpoint_every=3", "trainer.final_valid_bytes=4096", "model.encoder.dropout=0.1"),
)
# Each begins when its file appears. They are in the order in which a job reaches them.
PHASES = {
    "starting": ".",
    "storing bytes": ".cache/blt/bytes",
    "stage 1, setting up": "run/entropy_lm/run.json",
    "stage 1, training": "run/entropy_lm/metrics.csv",
    "stage 1, saving": "run/entropy_lm/checkpoints/.partial",
    "stage 1, ending": f"run/entropy_lm/checkpoints/step_{STEPS:08d}.ckpt",
    "between the stages": "run/entropy_lm/metrics.json",
    "storing entropies": ".cache/blt/entropies",
    "stage 2, training": "run/blt/metrics.csv",
    "stage 2, saving": "run/blt/checkpoints/.partial",
    "stage 2, ending": f"run/blt/checkpoints/step_{STEPS:08d}.ckpt",
}
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
PATIENCE = 120


def run_job(folder: Path, environment: dict[str, str], arguments: list[str]) -> None:
    os.chdir(folder)
    os.environ.update(environment)
    os.dup2(os.open("log", os.O_WRONLY | os.O_APPEND | os.O_CREAT), sys.stderr.fileno())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    harness.command(*COMMAND, *arguments)


class Job:
    """Ranks are forked from a process that has done the importing, unless the command is to start its own."""

    def __init__(self, folder: Path, ranks: int, own_ranks: bool) -> None:
        context, port = multiprocessing.get_context("forkserver"), harness.free_port()
        shared = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "GROUP_RANK": 0, "MASTER_PORT": port}
        each_rank = [
            shared | {"RANK": rank, "LOCAL_RANK": rank, "MASTER_ADDR": "127.0.0.1"} for rank in range(ranks)
        ]
        self.started = [
            context.Process(
                target=run_job,
                args=(
                    folder,
                    {key: str(value) for key, value in environment.items()},
                    [f"trainer.devices={ranks}"],
                ),
            )
            for environment in ([{}] if own_ranks or ranks == 1 else each_rank)
        ]
        for process in self.started:
            process.start()

    def is_running(self) -> bool:
        return all(process.is_alive() for process in self.started)

    def processes(self) -> list[psutil.Process]:
        parents = [psutil.Process(process.pid) for process in self.started]
        return [each for parent in parents for each in (parent, *parent.children(recursive=True))]

    def statuses(self, processes: list[psutil.Process]) -> list[int | None]:
        for process in self.started:
            process.join(PATIENCE)
        _, alive = psutil.wait_procs(processes, PATIENCE)
        survivors = [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]
        for each in survivors:
            each.kill()
        assert not survivors, "a process outlived the job"
        return [process.exitcode for process in self.started]


def finished_weights(folder: Path, ranks: int) -> bytes:
    if not (folder / "run/blt/metrics.json").exists():
        assert set(Job(folder, ranks, False).statuses([])) == {0}, (folder / "log").read_text()[-3000:]
    for stage in ("entropy_lm", "blt"):
        assert [row["step"] for row in read_rows(folder / "run" / stage / "metrics.csv")] == list(
            range(1, STEPS + 1)
        )
    return (folder / "run/blt/model/model.safetensors").read_bytes()


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--signals", type=int, default=100)
    arguments, rng = parser.parse_args(), random.Random(0)
    os.environ["OMP_NUM_THREADS"] = "1"
    multiprocessing.set_forkserver_preload(["blt.cli.train", "blt.training.fit", "torch._dynamo"])
    ways = list(product(SIGNALS, ("one", "all")))
    sent: list[dict[str, str]] = []
    same, late = [], 0
    with tempfile.TemporaryDirectory() as root:
        Path(root, "text").write_bytes(harness.text(arguments.data, 40_000))
        unbroken = {ranks: finished_weights(Path(tempfile.mkdtemp(dir=root)), ranks) for ranks in (1, 2)}
        for ranks in cycle((1, 2)):
            if len(sent) == arguments.signals:
                break
            folder = Path(tempfile.mkdtemp(dir=root))
            for phase, marker in PHASES.items():
                if len(sent) == arguments.signals or (folder / "run/blt/metrics.json").exists():
                    break
                # Starting its own ranks takes the command ten times as long.
                # Until the ranks have met, only a launcher can tell one that another has gone.
                own_ranks = ranks == 2 and (marker == "." or rng.random() < 0.15)
                job, (number, whom) = Job(folder, ranks, own_ranks), rng.choice(ways)
                before = last_change(folder)
                while job.is_running() and not (
                    (folder / marker).exists() and (marker == "." or last_change(folder) > before)
                ):
                    time.sleep(0.002)
                time.sleep(rng.uniform(0, (10 if own_ranks else 1) if marker == "." else 0.08))
                processes = []
                with suppress(psutil.NoSuchProcess):
                    processes = job.processes()
                    for process in processes if whom == "all" else [rng.choice(processes)]:
                        process.send_signal(number)
                was_finished = (folder / "run/blt/metrics.json").exists()
                statuses = job.statuses(processes)
                if was_finished or (
                    (folder / "run/blt/metrics.json").exists()
                    and marker.endswith(".ckpt")
                    and statuses[0] == 0
                ):
                    late += 1
                    continue
                assert all(statuses), (
                    f"{number.name} in {phase} gave {statuses}: {(folder / 'log').read_text()[-3000:]}"
                )
                how = "started by the command" if own_ranks else "started from outside"
                sent.append(
                    {
                        "phase": phase,
                        "signal": number.name,
                        "to": whom,
                        "ranks": f"2, {how}" if ranks == 2 else "1",
                    }
                )
                print(len(sent), *sent[-1].values(), sep=", ", file=sys.stderr)
            same.append(finished_weights(folder, ranks) == unbroken[ranks])
    results = {key: dict(Counter(each[key] for each in sent)) for key in sent[0]}
    totals = {
        "stopped_the_job": len(sent),
        "came_after_the_end": late,
        "runs": len(same),
        "runs_with_unbroken_weights": sum(same),
    }
    harness.report(totals | results, arguments)
    assert all(same)


def last_change(folder: Path) -> int:
    """Tells that a job has got past its start, where an earlier one has left the phase's file."""
    times = [0]
    for file in ("run/entropy_lm/run.json", "run/blt/run.json", ".cache/blt/bytes"):
        with suppress(FileNotFoundError):
            times.append((folder / file).stat().st_mtime_ns)
    return max(times)


if __name__ == "__main__":
    main()
