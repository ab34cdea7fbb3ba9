"""The longest pause of a stream from `blt serve` beside clients that strain it, and its memory for a long prompt."""

import itertools
import json
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import harness
import httpx
import psutil

import blt
from blt.models.build import initialised
from blt.models.byte_lm import ByteLMConfig

ENDLESS = {"prompt": "a", "max_tokens": 8192, "allow_eos": False, "stream": True}
JSON = {"Content-Type": "application/json"}


@contextmanager
def served(folder: Path) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    keys = [f"checkpoint={folder}", f"port={(port := harness.free_port())}"]
    with subprocess.Popen([sys.executable, "-m", "blt", "serve", *keys], stderr=subprocess.PIPE) as server:
        try:
            server.stderr.readline()
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=300) as http:
                http.post("/v1/completions", json={"prompt": "a", "max_tokens": 4})
                yield http, psutil.Process(server.pid)
        finally:
            server.kill()


def stalled_readers(http: httpx.Client) -> str:
    body = json.dumps(ENDLESS | {"n": 128})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with ExitStack() as clients:
        for _ in range(3):
            client = clients.enter_context(socket.create_connection(("127.0.0.1", http.base_url.port)))
            client.sendall(f"{head}\r\n\r\n{body}".encode())
        time.sleep(10)
    return "never read"


def posting(body: dict) -> Callable[[httpx.Client], int]:
    text = json.dumps(body, separators=(",", ":"))

    def post(http: httpx.Client) -> int:
        with http.stream("POST", "/v1/completions", content=text, headers=JSON) as answer:
            for _ in answer.iter_raw():
                pass
        return answer.status_code

    return post


def beside(http: httpx.Client, strains: list[Callable], seconds: float) -> dict:
    """The wait for a stream's first piece counts as a pause too."""
    end, answers, own, pause = time.monotonic() + seconds, Counter(), Counter(), 0.0

    def strain(work: Callable) -> None:
        while time.monotonic() < end:
            answers[str(work(http))] += 1

    threads = [threading.Thread(target=strain, args=[each]) for each in strains]
    for thread in threads:
        thread.start()
    while time.monotonic() < end or any(thread.is_alive() for thread in threads):
        last = time.monotonic()
        with http.stream("POST", "/v1/completions", json=ENDLESS | {"max_tokens": 200}) as answer:
            own[str(answer.status_code)] += 1
            for _ in answer.iter_raw():
                pause, last = max(pause, time.monotonic() - last), time.monotonic()
    return {"longest_pause_seconds": pause, "own_statuses": dict(own), "their_statuses": dict(answers)}


def pauses(folder: Path, text: str, seconds: float) -> dict:
    echo = {"prompt": text, "max_tokens": 0, "echo": True, "logprobs": 20}
    invalid = (
        {"prompt": [*[5] * 500_000, "a"]},
        {"prompt": [[5]] * 250_000},
        dict.fromkeys(map(str, range(90_000)), 0),
    )
    strains = {
        "stalled_readers": [stalled_readers],
        "invalid_bodies": [*map(posting, invalid)],
        "long_echoes": [
            *map(posting, (echo, echo | {"prompt": text[:500], "n": 128}, echo | {"stream": True}))
        ],
    }
    with served(folder) as (http, _):
        results = {"alone": beside(http, [], 2)}
        results |= {name: beside(http, each, seconds) for name, each in strains.items()}
        return results | {"all": beside(http, [*itertools.chain(*strains.values())], seconds)}


def growth(folder: Path, text: str) -> dict:
    with served(folder) as (http, server):
        before = peak = server.memory_info().rss
        with http.stream(
            "POST", "/v1/completions", json=ENDLESS | {"prompt": text[:2500], "max_tokens": 64}
        ) as answer:
            for _ in answer.iter_raw():
                peak = max(peak, server.memory_info().rss)
        time.sleep(0.5)
        after = server.memory_info().rss
    return {
        "growth_mb_while_generating": (peak - before) / 1e6,
        "growth_mb_afterwards": (after - before) / 1e6,
    }


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument(
        "--checkpoint", help="for the memory; by default random layers of SmolLM2-135M's sizes, over bytes"
    )
    arguments = parser.parse_args()
    text = harness.text(arguments.data, 64_000).decode("ascii", "ignore")
    with tempfile.TemporaryDirectory() as name:
        small, wide = Path(name, "small"), Path(name, "wide")
        model = initialised(harness.blt_config(512), seed=0)
        blt.LanguageModel(model, blt.build("model=blt_smoke", "patcher=space").patcher).save(small)
        if not arguments.checkpoint:
            config = ByteLMConfig(context=8192, layers=30, width=576, heads=9, kv_heads=3, ffn_width=1536)
            blt.LanguageModel(initialised(config, seed=0)).save(wide)
        results = {"memory": growth(arguments.checkpoint or wide, text)} | pauses(
            small, text, arguments.seconds
        )
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
