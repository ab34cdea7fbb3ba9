"""`make gpu`: all that needs a GPU, as a queue of parts. Run it again, and it goes on where it stopped.

A part gets at most 7.5 minutes at a time. Tests and studies go on from there; a benchmark that needs more has failed.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import gpu_packages
from gpu_parts import ROOT, Command, Part, all_parts

TURN_SECONDS = 420
SECONDS_TO_SAVE = 30
_NO_TESTS_LEFT = 5  # pytest's exit status.


class Queue:
    def __init__(self, folder: Path, copy_to: Path | None) -> None:
        self.folder, self.copy_to, self.file = folder, copy_to, folder / "results.json"
        self.results: dict[str, Any] = json.loads(self.file.read_text()) if self.file.exists() else {}
        path = [folder / "packages", ROOT, ROOT / "benchmarks", os.environ.get("PYTHONPATH")]
        # The compiler's cache lies here too, so that a second try starts from what the first has compiled.
        self.environment = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "compiled"), **os.environ}
        self.environment |= {
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
            "PYTHONUNBUFFERED": "1",
        }

    def status(self, part: Part) -> str:
        return str(self.results.get(part.name, {}).get("status", "waiting"))

    def record(self, part: Part, status: str, **notes: Any) -> None:
        self.results[part.name] = {"status": status, **notes, **part.result()}
        (draft := self.file.with_suffix(".draft")).write_text(json.dumps(self.results, indent=2) + "\n")
        draft.replace(self.file)
        for file in (self.file, self.folder / "log.txt") if self.copy_to else ():
            with suppress(shutil.SameFileError, FileNotFoundError):
                shutil.copy(file, self.copy_to)

    def take_turn(self, part: Part, seconds: float) -> None:
        part.folder.mkdir(exist_ok=True)
        before, end, status = part.progress(), time.monotonic() + seconds, 0
        print(f"---- {part.name}", flush=True)
        for command in part.commands():
            if (status := self._run(command, end, lambda: self.record(part, "unfinished"))) not in (
                0,
                _NO_TESTS_LEFT,
            ):
                break
        if status is not None:
            has_failed = status not in (0, _NO_TESTS_LEFT) or part.result().get("failed")
            self.record(part, "failed" if has_failed else "done", exit_status=status)
        elif seconds < TURN_SECONDS or part.progress() != before:
            self.record(part, "unfinished")
        else:
            self.record(part, "failed", why=f"It came no further in {seconds:.0f} seconds.")

    def _run(self, command: Command, end: float, meanwhile: Callable[[], None]) -> int | None:
        """The exit status, or None if its time ran out."""
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(command, cwd=ROOT, env=self.environment, **pipes)
        (copying := threading.Thread(target=self._copy_output, args=(process.stdout,), daemon=True)).start()
        try:
            while time.monotonic() < end:
                meanwhile()
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(2)
            return None
        finally:
            _stop(process)
            copying.join(5)

    def _copy_output(self, output: IO[bytes]) -> None:
        with (self.folder / "log.txt").open("ab", buffering=0) as log:
            for line in output:
                log.write(line)
                os.write(sys.stdout.fileno(), line)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """A run saves on SIGTERM. Nothing that it has started may stay on the GPU."""
    import psutil

    if process.poll() is not None:
        return
    family = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(SECONDS_TO_SAVE)
    for each in (process, *family):
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--folder", type=Path, default=ROOT / "outputs/gpu", help="of the results and all work"
    )
    parser.add_argument("--copy-to", type=Path, help="a folder that also gets results.json and log.txt")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="stop within this time")
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="PART", help="run these, also if they have ended"
    )
    parser.add_argument(
        "--corpus", default=f"{sysconfig.get_path('purelib')}/**/*.py", help="the studies' text"
    )
    parser.add_argument("--toy", action="store_true", help="try the queue itself, on tiny models")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    end, folder = time.monotonic() + 60 * arguments.minutes - SECONDS_TO_SAVE, arguments.folder.absolute()
    parts = {part.name: part for part in all_parts(folder, arguments.corpus, arguments.toy)}
    if unknown := set(arguments.only) - parts.keys():
        sys.exit(f"There is no part {unknown.pop()}. The parts are {', '.join(parts)}.")
    for each in filter(None, (folder, arguments.copy_to)):
        each.mkdir(parents=True, exist_ok=True)
    gpu_packages.provide(folder / "packages")
    # Or every test would be skipped, and count as done.
    if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        sys.exit("torch finds no GPU.")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    queue, chosen = Queue(folder, arguments.copy_to), [parts[name] for name in arguments.only or parts]
    for part in chosen:
        if arguments.only and queue.status(part) in ("done", "failed"):
            part.reopen()
            queue.record(part, "waiting")
    for part in chosen:
        while (
            queue.status(part) not in ("done", "failed")
            and (left := end - time.monotonic()) >= part.least_seconds
        ):
            queue.take_turn(part, min(left, TURN_SECONDS))
        if queue.status(part) not in ("done", "failed"):
            break
    for name, part in parts.items():
        print(f"{name}: {queue.status(part)}", *queue.results.get(name, {}).get("failed", ()), sep="\n    ")
    print(f"The results are in {queue.file}")
    sys.exit(any(queue.status(part) == "failed" for part in chosen))


if __name__ == "__main__":
    main()
