"""On disks with and without flock."""

import errno
import fcntl
import threading
import time
from pathlib import Path

import pytest
from lightning.pytorch import Callback

import blt
from blt.io import files, locking
from blt.io.locking import Lock, locked
from tests.cluster.slurm import until
from tests.commands import refusal, stop_at, train, training, weights

SPACE = ("stage=blt", "patcher=space")


def without_flock(monkeypatch, code=errno.ENOSYS):
    def flock(*_):
        raise OSError(code, "No flock here")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locking, "_LEASE_SECONDS", 0.3)


def abandon(file):
    """Leaves the lock as a holder would that nobody can prove dead, as on another node."""
    with locked(file):
        lease = file.with_name(f"{file.name}.lease")
        content = lease.read_bytes()
    lease.write_bytes(content)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_a_dead_holders_lock_is_taken_over(monkeypatch, code):
    without_flock(monkeypatch, code)
    abandon(Path("a.lock"))
    lock = Lock(Path("a.lock"))
    assert not lock.acquire(0)
    assert lock.acquire_unless_in_use()
    lock.release()


def test_without_flock_waits_shorter_than_a_lease_add_up(monkeypatch):
    """A job of a sweep waits in such steps."""
    without_flock(monkeypatch)
    abandon(Path("a.lock"))
    lock = Lock(Path("a.lock"))
    assert any(lock.acquire(0.1) for _ in range(10))
    lock.release()


def test_without_flock_a_living_holder_keeps_its_lock(monkeypatch):
    without_flock(monkeypatch)
    monkeypatch.setattr(locking, "_LEASE_SECONDS", 0.9)
    with locked(Path("a.lock")):
        assert not Lock(Path("a.lock")).acquire_unless_in_use()


def test_a_job_that_waits_names_the_lock_and_goes_on_once_it_is_removed(monkeypatch, caplog):
    monkeypatch.setattr(locking, "_QUIET_SECONDS", 0.05)

    def follow_the_advice():
        deadline = time.monotonic() + 5
        while not caplog.messages and time.monotonic() < deadline:
            time.sleep(0.01)
        Path("a.lock").unlink()

    with locked(Path("a.lock")):
        threading.Thread(target=follow_the_advice).start()
        assert Lock(Path("a.lock")).acquire(10)
    assert caplog.messages == [
        "Waiting for the job that holds a.lock. If no such job is running, remove that file."
    ]


def test_a_run_folder_in_use_names_its_lock(corpus, capsys):
    with locked(Path("run/.lock")):
        assert "remove run/.lock." in refusal(capsys, *training(corpus, *SPACE))


@pytest.mark.slow
def test_without_flock_a_killed_run_resumes_elsewhere(corpus, monkeypatch):
    without_flock(monkeypatch, errno.ENOLCK)
    train(corpus, *SPACE, "run_dir=unbroken")
    with monkeypatch.context() as patch:
        stop_at(2, patch)
        with pytest.raises(SystemExit):
            train(corpus, *SPACE)
    abandon(Path("run/.lock"))
    train(corpus, *SPACE)
    assert weights("run") == weights("unbroken")


def test_a_job_that_has_lost_its_lock_stops_and_writes_no_more(corpus, monkeypatch):
    class Usurper(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 3:
                Path("run/.lock.lease").unlink()
                until(lambda: files.lost_locks, seconds=20)
                self.seen = {file: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()}

    without_flock(monkeypatch)
    with pytest.raises(blt.BLTError, match="has lost its lock"):
        blt.train(*training(corpus, *SPACE)[1:], callbacks=[usurper := Usurper()])
    assert {file: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()} == usurper.seen
    train(corpus, *SPACE)
    assert Path("run/metrics.json").exists()
