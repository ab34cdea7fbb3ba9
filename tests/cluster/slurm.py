"""A real SLURM of two nodes, in namespaces of its own: it reaches no network, and ends with its first process."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.commands import ROOT

PATIENCE = 180
_PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"
_UNSHARE = ("unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child")
_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter", "script")

_CONFIG = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={0}/munge.socket
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool-%n
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/%n.pid
SlurmctldLogFile={0}/slurmctld.log
SlurmdLogFile={0}/%n.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MessageTimeout=60
KillWait=120
GresTypes=gpu
NodeName=node[1-2] Port=[7001-7002] CPUs=8 RealMemory=4096 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""
# With only 127.0.0.1, the daemons resolve no name. They last until the tests close the pipe, or die.
_BOOT = """
hostname login
printf '127.0.0.1 localhost login node1 node2\n' > hosts
mount --bind hosts /etc/hosts
ip link set lo up
ip address add 127.0.0.2/8 dev lo
head -c 128 /dev/urandom > munge.key
munged --force --key-file=$PWD/munge.key --socket=$PWD/munge.socket --pid-file=$PWD/munge.pid \
    --log-file=$PWD/munge.log --seed-file=$PWD/munge.seed
slurmctld
slurmd -N node1
slurmd -N node2
echo up
read
"""


def until(condition, describe=str, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, describe()
        time.sleep(0.2)
    return found


@dataclass
class Cluster:
    pid: int
    environment: dict

    def start(self, script, **options):
        """A shell on the login node, in the present folder."""
        spaces = [f"--{name}" for name in ("net", "uts", "mount")]
        spaces.append(f"--pid=/proc/{self.pid}/ns/pid_for_children")
        command = ["nsenter", f"--target={self.pid}", *spaces, f"--wd={Path.cwd()}", "bash", "-ec", script]
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True, **options}
        return subprocess.Popen(command, env=self.environment, **options)

    def run(self, script):
        shell = self.start(script)
        printed = shell.communicate(timeout=PATIENCE)[0]
        assert shell.returncode == 0, printed
        return printed.strip()

    def job(self, number):
        return dict(re.findall(r"(\w+)=(\S*)", self.run(f"scontrol show job {number}")))


@contextmanager
def running():
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=_PATH)]:
        pytest.skip(f"needs {', '.join(missing)}: .ci/install-slurm installs them")
    if os.geteuid() or subprocess.run([*_UNSHARE, "true"]).returncode:
        pytest.skip("SLURM's daemons need root, with the right to make namespaces")
    with TemporaryDirectory() as name:  # pytest's folders are too deep for a socket's name.
        folder = Path(name)
        (folder / "slurm.conf").write_text(_CONFIG.format(folder))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        environment = os.environ | {
            "SLURM_CONF": f"{folder}/slurm.conf",
            "PATH": _PATH,
            "PYTHONPATH": str(ROOT),
            "CUDA_VISIBLE_DEVICES": "",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(
            [*_UNSHARE, "bash", "-ec", _BOOT], cwd=folder, env=environment, **pipes
        ) as first:
            assert first.stdout.readline() == b"up\n"
            cluster = Cluster(first.pid, environment)
            until(
                lambda: cluster.run("sinfo --noheader --format=%D:%t") == "2:idle",
                lambda: "".join(file.read_text() for file in folder.glob("*.log")),
            )
            yield cluster
