"""Ports for servers and ranks that begin to listen some time after their port is chosen."""

import itertools
import os
import socket

# Below those that the system gives to any connection, and above those of our SLURM jobs. Each worker of pytest has its own.
_FIRST, _EACH = 25000, 500
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % 15
_turns = itertools.count(os.getpid())


def free_port():
    for turn in itertools.islice(_turns, _EACH):
        port = _FIRST + _WORKER * _EACH + turn % _EACH
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port
    raise RuntimeError("All of this worker's ports are in use.")
