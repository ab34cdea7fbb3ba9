"""The training command's speed: as it is, compiled, beside a busy process, and in another checkout.

Beside the busy process, it runs with `sharing_busy_cores` and without.
The runs take turns of a few seconds, so that a change in the machine's speed hits all alike.
"""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import harness

ROOT = Path(__file__).parents[1]
TURN_SECONDS = 2
TURN_STEPS = 5  # At least. One step of each turn is timed with the pause, and must not be the median.
RECIPE = (
    "patcher=space model.latent.layers=3 model.ngrams.rows=200003 optimizer=muon optimizer.sparse_hash_updates=true "
    "trainer.batch_bytes=8192"
)
KEYS = (
    "stage=blt trainer.max_flops=null trainer.accelerator=cpu trainer.log_every=1 trainer.final_valid_bytes=1024 "
    "trainer.progress_bar=false"
)
BUSY = ("beside_a_busy_process", "beside_it_without_sharing")
# Trains with one part of blt.training.fit replaced.
WITHOUT = """
from contextlib import nullcontext
from unittest import mock
from lightning.pytorch import Callback
from blt.cli import main
with mock.patch("blt.training.fit.{}", {}):
    main("train")
"""
WITHOUT_SHARING = WITHOUT.format("sharing_busy_cores", "nullcontext")
WITHOUT_A_TRIAL = WITHOUT.format("CompileTrial", "lambda module: Callback()")


def started(
    command: list[str | Path], scope: ExitStack, folder: Path, checkout: Path = ROOT
) -> subprocess.Popen[bytes]:
    """In a group of its own, which waits for its turn."""
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    process = subprocess.Popen([sys.executable, *command], cwd=folder, env=environment, process_group=0)
    scope.callback(send, [process], signal.SIGKILL)
    send([process], signal.SIGSTOP)
    return process


def send(processes: list[subprocess.Popen[bytes]], number: int) -> None:
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)


def take_turn(team: list[subprocess.Popen[bytes]], run: Path, steps: int) -> None:
    """It ends early with its first process."""
    steps += len(harness.logged(run, "bytes_per_second"))
    send(team, signal.SIGCONT)
    while team[0].poll() is None and len(harness.logged(run, "bytes_per_second")) < steps:
        with suppress(subprocess.TimeoutExpired):
            team[0].wait(TURN_SECONDS)
    send(team, signal.SIGSTOP)
    if team[0].returncode:
        raise SystemExit("A run failed.")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--checkout", type=Path, help="of another commit, to compare with")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--parts", nargs="+", default=["plain", "compiled", "beside"])
    parser.add_argument("--keys", default=RECIPE, help="of the run, such as experiment=speedrun")
    arguments = parser.parse_args()
    data = Path(arguments.data).absolute() if arguments.data else "null"
    script, other = ROOT / "train.py", arguments.checkout and arguments.checkout.absolute()
    runs = {"plain": (ROOT, [script]), "compiled": (ROOT, ["-c", WITHOUT_A_TRIAL, "trainer.compile=true"])}
    runs |= {BUSY[0]: (ROOT, [script]), BUSY[1]: (ROOT, ["-c", WITHOUT_SHARING])}
    runs = {name: run for name, run in runs.items() if name.partition("_")[0] in arguments.parts}
    runs |= {"other_checkout": (other, [other / "train.py"])} if other else {}
    keys = [
        *f"{arguments.keys} {KEYS} trainer.max_steps={arguments.steps} run_dir=run".split(),
        f"data.path={data}",
    ]
    with ExitStack() as scope:
        top, teams = Path(scope.enter_context(tempfile.TemporaryDirectory())), {}
        for name, (checkout, command) in runs.items():
            (top / name).mkdir()
            teams[name] = [started([*command, *keys], scope, top / name, checkout)]
            take_turn(teams[name], top / name / "run", 1)
        for name in teams.keys() & BUSY:
            teams[name].append(started(["-c", "while True: pass"], scope, top))
        while running := [name for name, team in teams.items() if team[0].poll() is None]:
            for name in running:
                take_turn(teams[name], top / name / "run", TURN_STEPS)
        rates = {name: harness.logged_median(top / name / "run", "bytes_per_second") for name in runs}
    results = {"bytes_per_second": rates}
    if BUSY[0] in rates:
        results["sharing_over_not_sharing"] = rates[BUSY[0]] / rates[BUSY[1]]
    if "plain" in rates:
        results["over_plain"] = {
            name: rate / rates["plain"] for name, rate in rates.items() if name != "plain"
        }
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
