import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from blt.training import cpu_tuning

# In a process of its own, since OpenMP counts the cores and reads its settings as it is loaded.
MEASURING = """
import json, os, subprocess, sys, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import psutil, torch
from blt.training.cpu_tuning import sharing_busy_cores

def burnt():
    "The CPU seconds of the other threads, over some small operations with pauses between them."
    values, before = torch.zeros(2**17), time.process_time() - time.thread_time()
    for _ in range(20):
        values.add_(1)
        time.sleep(0.02)
    return time.process_time() - time.thread_time() - before

def once(has_settled):
    "The load is looked at only now and then."
    for _ in range(30):
        if has_settled(seconds := burnt()):
            break
    return seconds

torch.set_num_threads(2)
neighbour = subprocess.Popen([sys.executable, "-c", f"import os\\nwhile os.getppid() == {os.getpid()}: pass"])
try:
    found = {"off": min(burnt(), burnt())}
    low, high = found["off"] / 10, found["off"] / 4
    with sharing_busy_cores():
        found["on"] = once(lambda seconds: seconds < low)
    found["off again"] = once(lambda seconds: seconds > high)
    with sharing_busy_cores():
        once(lambda seconds: seconds < low)
        # Other tests may keep the cores busy, so only their clocks can be stopped.
        psutil.cpu_times = lambda percpu, times=psutil.cpu_times(percpu=True): times
        found["on idle cores"] = once(lambda seconds: seconds > high)
finally:
    neighbour.kill()
print(json.dumps(found))
"""


@pytest.mark.slow
def test_threads_stop_spinning_beside_a_busy_process_and_only_there():
    if sys.platform != "linux" or "libgomp" not in Path("/proc/self/maps").read_text():
        pytest.skip("This torch does not use GNU OpenMP.")
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("On one core, OpenMP's threads never spin for long.")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("OMP_", "GOMP_"))}
    burnt = json.loads(subprocess.check_output([sys.executable, "-c", MEASURING], env=environment))
    assert burnt["on"] < burnt["off"] / 10
    assert min(burnt["off again"], burnt["on idle cores"]) > burnt["off"] / 4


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


@pytest.mark.parametrize(
    ("is_rounded", "has_gpu", "precision"),
    [(False, False, "medium"), (True, False, "highest"), (False, True, "highest")],
)
def test_the_widest_products_are_taken_only_if_all_stay_in_fp32(is_rounded, has_gpu, precision, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"sse4a": True, "avx512_bf16": True})
    monkeypatch.setattr(cpu_tuning, "_products_are_rounded", lambda: is_rounded)
    with cpu_tuning.widest_products(torch.device("cpu")):
        assert torch.get_float32_matmul_precision() == precision
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize("precision", ["none", "tf32"])
@pytest.mark.parametrize("place", [torch.backends, torch.backends.cuda.matmul], ids=["all", "cuda"])
def test_the_widest_products_leave_the_users_settings_as_they_were(place, precision, monkeypatch, request):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"sse4a": True, "avx512_bf16": True})
    request.addfinalizer(lambda: setattr(place, "fp32_precision", "none"))
    place.fp32_precision = precision
    settings = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
    before = [each.fp32_precision for each in settings]
    with cpu_tuning.widest_products(torch.device("cpu")):
        assert precision == "none" or [each.fp32_precision for each in settings] == before
    assert [each.fp32_precision for each in settings] == before


def test_the_widest_products_have_the_precision_of_fp32():
    x = torch.randn(512, 512, generator=torch.Generator().manual_seed(0))
    with cpu_tuning.widest_products(torch.device("cpu")):
        torch.testing.assert_close((x @ x).double(), x.double() @ x.double(), atol=1e-3, rtol=0)
    with torch.autocast("cpu", torch.bfloat16):
        assert cpu_tuning._products_are_rounded()
