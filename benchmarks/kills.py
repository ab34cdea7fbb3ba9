"""Kills a run twenty times at random moments, half of them during a save, and checks what survives."""

import multiprocessing
import random
import tempfile
import time
from pathlib import Path

import harness

EVERY, STEPS = 5, 260


def newest_checkpoint(run):
    return max(
        (int(path.stem.removeprefix("step_")) for path in run.glob("checkpoints/step_*.ckpt")), default=0
    )


def logged_step(run):
    lines = (run / "metrics.csv").read_text().splitlines() if (run / "metrics.csv").exists() else []
    return int(step) if lines and (step := lines[-1].partition(",")[0]).isdigit() else 0


def main():
    arguments, rng = harness.parser(__doc__).parse_args(), random.Random(0)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["blt.cli.train", "blt.training.phase"])
    with tempfile.TemporaryDirectory() as folder:
        run, lost, during_a_save = Path(folder, "killed"), [], 0
        command = [
            "train",
            "experiment=smoke",
            "stage=blt",
            "patcher=space",
            f"cache_dir={folder}",
            "trainer.progress_bar=false",
        ]
        command += [
            f"trainer.max_steps={STEPS}",
            f"trainer.checkpoint_every={EVERY}",
            "trainer.log_every=1",
            "trainer.valid_every=999",
        ]
        for kill in range(20):
            begun = logged_step(run)
            (job := context.Process(target=harness.command, args=(*command, f"run_dir={run}"))).start()
            draft = run / "checkpoints" / ".partial"
            while job.is_alive() and not (logged_step(run) > begun and (kill % 2 or draft.exists())):
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.25 if kill % 2 else 0.02))
            assert job.is_alive(), "the run ended before it was killed"
            job.kill()
            job.join()
            during_a_save += draft.exists()
            lost.append(logged_step(run) - newest_checkpoint(run))
        for name in ("killed", "unbroken"):
            harness.command(*command, f"run_dir={folder}/{name}")
        killed, unbroken = (
            Path(folder, name, "model/model.safetensors").read_bytes() for name in ("killed", "unbroken")
        )
    results = {
        "kills": len(lost),
        "during_a_save": during_a_save,
        "checkpoint_every": EVERY,
        "most_steps_lost": max(lost),
    }
    harness.report(results | {"same_weights_as_unbroken": killed == unbroken}, arguments)


if __name__ == "__main__":
    main()
