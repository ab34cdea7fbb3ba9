import threading
import time

import torch

from blt.training import cpu_tuning


def teams_come_to(count):
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        if sum("_idle_team" in each.name for each in threading.enumerate()) == count:
            return True
        time.sleep(0.005)
    return False


def test_threads_outnumber_the_cores_just_while_others_need_those(monkeypatch):
    busy_cores = [0]
    monkeypatch.setattr(cpu_tuning, "_LOOK_EVERY", 0.01)
    monkeypatch.setattr(cpu_tuning, "_seconds_of_others", lambda _: busy_cores[0] * time.monotonic())
    monkeypatch.setattr(cpu_tuning.os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    with cpu_tuning.sharing_busy_cores():
        for busy_cores[0], teams in ((6, 2), (3, 0), (7, 2)):
            assert teams_come_to(teams)
    assert teams_come_to(0)
