"""Locks between jobs. None outlives its holder for long, also on a shared disk that lacks `flock`."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from blt.io.files import lost_locks

log = logging.getLogger(__name__)

_LEASE_SECONDS = 90.0  # NFS may show a file's old time for a minute.
_QUIET_SECONDS = 10.0
# As Lustre, NFS and others say it. The last is the kernel's own ENOTSUPP.
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)


class Lock:
    """`flock` where the disk has it. Otherwise a lease, which its holder renews and others take once it lapses."""

    def __init__(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self.file = file
        self._lock: BaseFileLock = FileLock(file, fallback_to_soft=False)
        self._has_told = False

    def acquire_unless_in_use(self) -> bool:
        """Waits only as long as it takes to tell a living holder from a dead one."""
        if self._acquire(0):
            return True
        return isinstance(self._lock, SoftFileLease) and self.acquire(1.5 * _LEASE_SECONDS)

    def acquire(self, seconds: float) -> bool:
        if self._acquire(quiet := min(seconds, _QUIET_SECONDS)):
            return True
        if not self._has_told:
            # As an error, since the one that waits may be any rank.
            log.error(
                f"Waiting for the job that holds {self.file}. If no such job is running, remove that file."
            )
            self._has_told = True
        return self._acquire(seconds - quiet)

    def release(self) -> None:
        self._lock.release()
        lost_locks.discard(self.file)

    def _acquire(self, seconds: float) -> bool:
        try:
            with suppress(Timeout):
                self._lock.acquire(timeout=seconds)
        except OSError as error:
            if error.errno not in _NO_FLOCK or isinstance(self._lock, SoftFileLease):
                raise
            # Under another name, since the file of an flock stays when it is released.
            self.file = self.file.with_name(f"{self.file.name}.lease")
            self._lock = SoftFileLease(
                self.file, lease_duration=_LEASE_SECONDS, on_compromise=self._note_loss
            )
            return self._acquire(seconds)
        return self._lock.is_locked

    def _note_loss(self, _: object) -> None:
        """On the thread that renews the lease. The job's next step or write raises the error."""
        lost_locks.add(self.file)


@contextmanager
def locked(file: Path) -> Iterator[None]:
    """Waits for as long as another job holds it."""
    lock = Lock(file)
    while not lock.acquire(3600):
        pass
    try:
        yield
    finally:
        lock.release()
