"""The commands of docs/clusters.md under a real SLURM, with a tiny model and fewer nodes."""

import json
import re
import shlex
import subprocess
import time
from pathlib import Path

import pytest

from tests.cluster import slurm
from tests.cluster.holding import held, holding
from tests.cluster.slurm import PATIENCE, until
from tests.commands import ROOT, start, training, wait, weights

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    with slurm.running() as running:
        yield running


def documented(sign, replacements):
    blocks = re.findall(r"```bash\n(.*?)```", (ROOT / "docs/clusters.md").read_text(), re.DOTALL)
    (text,) = (block for block in blocks if sign in block)
    for old, new in {**replacements, "train.py": str(ROOT / "train.py")}.items():
        assert old in text
        text = text.replace(old, new)
    return text


def logs():
    return "".join(file.read_text() for end in ("out", "err") for file in Path().rglob(f"*.{end}"))


def start_again(cluster, job, restarts):
    """SLURM would first let it wait for two minutes."""
    waiting = {"JobState": "PENDING", "Restarts": str(restarts)}
    until(lambda: waiting.items() <= cluster.job(job).items(), logs)
    time.sleep(1)  # A node refuses a job in the second in which it has ended it.
    cluster.run(f"scontrol update job={job} TimeLimit=60 StartTime=now")


def test_the_batch_script_resumes_after_a_requeue_and_after_its_time_limit(cluster, corpus):
    arguments = training(corpus, "stage=blt", "patcher=space", "trainer=fsdp", "trainer.max_steps=6")
    keys = [each for each in arguments[1:] if not each.startswith("run_dir")] + holding(2, times=2)
    script = documented(
        "#SBATCH",
        {
            "--nodes=16 --ntasks-per-node=8 --gpus-per-node=8": "--nodes=2 --ntasks-per-node=1",
            "--cpus-per-task=8": "--cpus-per-task=2",
            "experiment=paper_8b data=dclm data.max_bytes=100_000_000_000": shlex.join(keys),
        },
    )
    Path("job.sh").write_text(script)
    job = cluster.run("sbatch --parsable job.sh")
    until(lambda: len(held(2)) == 2, logs)
    cluster.run(f"scontrol requeue {job}")
    start_again(cluster, job, 1)
    until(lambda: len(held(3)) == 2, logs)
    cluster.run(f"scontrol update job={job} TimeLimit=5")
    assert wait(start(arguments, 2)) == [0, 0]  # While SLURM gets round to its signal.
    start_again(cluster, job, 2)
    until(lambda: cluster.job(job)["JobState"] in ("COMPLETED", "FAILED"), logs)

    assert cluster.job(job)["JobState"] == "COMPLETED", logs()
    assert re.findall(r"Resuming \S+ after step (\d+)", logs()) == ["2", "3"]
    assert weights("outputs/8b") == weights("run")


def test_the_submitit_sweep_resumes_after_its_time_limit(cluster, corpus):
    """Each job starts two ranks, and so must pass the signal on."""
    arguments = training(corpus, "stage=blt", "patcher=strided", "trainer.devices=2")
    keys = [each for each in arguments[1:] if not each.startswith("run_dir")] + holding(2)
    command = documented(
        "submitit_slurm",
        {
            "gpus_per_node=8": "gpus_per_node=2",
            "cpus_per_task=64": "cpus_per_task=2",
            "mem_gb=512": "mem_gb=1",
            "4.5,6,8": f"4,6 {shlex.join(keys)}",
        },
    )
    with Path("sweep.out").open("w") as output:
        sweep = cluster.start(command, stdout=output, stderr=subprocess.STDOUT)
    until(lambda: len(held(2)) == 4, logs)
    jobs = cluster.run("squeue --noheader --format=%i").split()
    for job in jobs:
        cluster.run(f"scontrol update job={job} TimeLimit=2")
    for size in (4, 6):
        unbroken = [*arguments, f"patcher.patch_size={size}", f"run_dir={size}"]
        assert wait(start(unbroken, 2)) == [0, 0]
    for job in jobs:
        start_again(cluster, job, 1)

    assert sweep.wait(PATIENCE) == 0, logs()
    assert re.findall(r"Resuming \S+ after step (\d+)", logs()) == ["2", "2"]
    (folder,) = Path("outputs/sweep").iterdir()
    assert [weights(folder / "0"), weights(folder / "1")] == [weights("4"), weights("6")]


# By its path, since importing the package takes seconds.
_PROBE = f"""
import json, os, runpy, sys, types
sys.modules["blt.errors"] = types.SimpleNamespace(require=None)
slurm = runpy.run_path("{ROOT}/blt/distributed/slurm.py")
with open(sys.argv[1], "a") as file:
    print(json.dumps(slurm["rank_variables"]() | {{"interactive": slurm["is_interactive"]()}}), file=file)
"""


def test_only_the_tasks_of_a_step_are_ranks_and_each_step_has_its_own_address(cluster):
    Path("probe.py").write_text(_PROBE)
    Path("job.sh").write_text(
        "#!/bin/sh\npython probe.py script\nsrun python probe.py all\nsrun -N1 -n2 -w node2 python probe.py some\n"
    )
    Path("shell.sh").write_text(
        "[ $SLURM_PROCID = 0 ] || exit 0\npython probe.py shell\nsrun --overlap -n2 python probe.py nested\n"
        "sbatch --wait -N2 -n4 --ntasks-per-node=2 job.sh\n"
    )
    cluster.run("script -qec 'srun -n3 --job-name=named --pty sh shell.sh' /dev/null")

    def seen(name, *keys):
        rows = map(json.loads, Path(name).read_text().splitlines())
        return sorted(tuple(row.get(key) for key in keys) for row in rows)

    assert seen("shell", "RANK", "interactive") == [(None, True)]
    assert seen("script", "RANK", "interactive") == [(None, False)]
    assert seen("nested", "RANK", "WORLD_SIZE") == [("0", "2"), ("1", "2")]
    assert seen("all", "RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR") == [
        (str(n), "2", "node1") for n in range(4)
    ]
    assert seen("some", "RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR") == [
        (str(n), "2", "node2") for n in range(2)
    ]
    assert len({*seen("all", "MASTER_PORT"), *seen("some", "MASTER_PORT")}) == 2
