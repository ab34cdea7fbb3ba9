"""The bytes that CPU ranks send each other in a step, as the kernel counts them, beside the plan's figure.

It needs Linux and `unshare`: in a network namespace of their own, nothing else uses the ranks' loopback.
"""

import fcntl
import os
import socket
import struct
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import harness
import psutil
from lightning.pytorch import Callback, Trainer

import blt
from blt.distributed import ranks
from blt.io.files import read_json

FEW, MANY = 2_003, 200_003
FIRST_STEP, STEPS = 2, 6
# Ranks, ranks on each node, and keys.
LAYOUTS = {
    "fsdp": (2, 2, ["trainer=fsdp"]),
    "ddp": (2, 2, ["trainer=ddp"]),
    "fsdp_4": (4, 4, ["trainer=fsdp"]),
    "ddp_4": (4, 4, ["trainer=ddp"]),
    "fsdp_two_passes": (2, 2, ["trainer=fsdp", "trainer.micro_batch_bytes=256"]),
    "fsdp_two_nodes_two_passes": (4, 2, ["trainer=fsdp", "trainer.micro_batch_bytes=128"]),
    "replicated_muon": (4, 2, ["trainer=fsdp", "trainer.replicate_nodes=true", "optimizer=muon"]),
}


class Counter(Callback):
    def __init__(self) -> None:
        self.sent: dict[int, int] = {}

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step in {FIRST_STEP, FIRST_STEP + STEPS} - self.sent.keys():
            ranks.barrier()
            self.sent[trainer.global_step] = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
            ranks.barrier()


def sent_per_step(keys: list[str]) -> float:
    blt.train(*keys, callbacks=[counter := Counter()])
    return (counter.sent[FIRST_STEP + STEPS] - counter.sent[FIRST_STEP]) / STEPS


def measure(layout: str, rows: int, data: str | None) -> dict[str, float]:
    world, per_node, keys = LAYOUTS[layout]
    keys = [*keys, "experiment=smoke", "stage=blt", "patcher=space", f"model.ngrams.rows={rows}"]
    keys += [f"data.path={data or 'null'}", "trainer.accelerator=cpu", f"trainer.devices={per_node}"]
    keys += [f"trainer.max_steps={FIRST_STEP + STEPS + 1}", "trainer.progress_bar=false"]
    with tempfile.TemporaryDirectory() as folder:
        sent = harness.on_ranks(partial(sent_per_step, [*keys, f"run_dir={folder}/run"]), world, per_node)[0]
        harness.command("plan", *keys, f"nodes={world // per_node}", f"output={folder}/plan.json")
        planned = 1e9 * read_json(Path(folder, "plan.json"))["sent_gb_per_step"]["total"]
    return {"sent_mb": sent / 1e6, "planned_over_sent": planned / sent}


def enter_own_network() -> None:
    if not os.environ.get("IN_OWN_NETWORK"):
        command = ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv]
        os.execvpe(command[0], command, os.environ | {"IN_OWN_NETWORK": "1", "GLOO_SOCKET_IFNAME": "lo"})
    set_flags, up = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP: a new namespace's loopback is down.
    with socket.socket() as control:
        fcntl.ioctl(control, set_flags, struct.pack("16sh22x", b"lo", up))


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    arguments, results = parser.parse_args(), {}
    enter_own_network()
    for layout in arguments.layouts:
        results[layout] = many = measure(layout, MANY, arguments.data)
        if layout in ("fsdp", "ddp"):
            few = measure(layout, FEW, arguments.data)
            many |= {f"{key}_with_few_rows": value for key, value in few.items()}
            many["growth"] = many["sent_mb"] / few["sent_mb"]
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
