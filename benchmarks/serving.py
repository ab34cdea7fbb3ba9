"""`blt serve` under 64 clients, a tenth of whose requests hang up. Each reply is checked against `generate`."""

import asyncio
import contextlib
import random
import subprocess
import sys
import time
from collections import Counter
from typing import Any

import harness
import openai
import psutil

import blt

CLIENTS, CASES, KEY = 64, 96, "benchmark"
MARGIN = 2e-5  # In nats. In fp32, one row and a batch differ by up to about 1e-6.


def cases(lm: blt.LanguageModel, text: bytes) -> list[tuple[dict[str, Any], str]]:
    found, chance = [], random.Random(0)
    for seed in range(10 * CASES):
        prompt, size = (
            text[100 * (seed % CASES) :][: chance.randrange(300)].decode(errors="ignore"),
            chance.randrange(1, 200),
        )
        options = {
            "seed": seed,
            "temperature": chance.choice([0, 0.7, 1]),
            "top_p": chance.choice([None, 0.9]),
        }
        reply = lm.generate(prompt, size, **options)
        if is_sure(lm, prompt, size, options, reply):
            found.append((options | {"prompt": prompt, "max_tokens": size}, reply))
        if len(found) == CASES:
            return found
    raise SystemExit(f"Only {len(found)} cases have a reply that rounding cannot change.")


def is_sure(lm: blt.LanguageModel, prompt: str, size: int, options: dict[str, Any], reply: str) -> bool:
    """Whether no patch end and no choice of a byte is so close that a batch's rounding could turn it."""
    if (threshold := getattr(lm.patcher and lm.patcher.config, "threshold", None)) is not None:
        lower, higher = (
            lm.with_threshold(threshold + each).patches(prompt + reply) for each in (-MARGIN, MARGIN)
        )
        if lower != higher:
            return False
    if temperature := options["temperature"]:
        nudged = (options | {"temperature": temperature * (1 + each)} for each in (-MARGIN, MARGIN))
        return all(lm.generate(prompt, size, **each) == reply for each in nudged)
    best = (
        sorted(each.values()) for each in lm.complete(prompt, size, top_log_probs=2, **options).top_log_probs
    )
    return all(values[-1] - values[-2] > MARGIN for values in best if len(values) > 1)


async def ask(client: openai.AsyncOpenAI, options: dict[str, Any], streams: bool) -> str:
    answer = await client.completions.create(model="blt", stream=streams, **options)
    if not streams:
        return answer.choices[0].text
    async with answer:
        return "".join([chunk.choices[0].text async for chunk in answer])


async def crowd(
    url: str, known: list[tuple[dict[str, Any], str]], server: psutil.Process, seconds: float
) -> Any:
    replies, sizes, end = Counter[str](), [], time.monotonic() + seconds
    client = openai.AsyncOpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=120)

    async def one_client(chance: random.Random) -> None:
        while time.monotonic() < end:
            (options, expected), streams = chance.choice(known), chance.random() < 0.5
            try:
                if chance.random() < 0.1:
                    endless = options | {"max_tokens": 8192, "extra_body": {"allow_eos": False}}
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(ask(client, endless, streams), 2 * chance.random())
                    replies["hung_up"] += 1
                else:
                    replies["right" if await ask(client, options, streams) == expected else "wrong"] += 1
                    sizes.append(len(expected.encode()))
            except openai.APIError:
                replies["lost"] += 1

    async def memory() -> list[int]:
        return [await asyncio.sleep(seconds / 8) or server.memory_info().rss // 10**6 for _ in range(8)]

    resident, *_ = await asyncio.gather(
        memory(), *(one_client(random.Random(seed)) for seed in range(CLIENTS))
    )
    await asyncio.sleep(1)
    health: Any = await client.get(url.replace("/v1", "/health"), cast_to=object)
    return {
        "replies": dict(replies),
        "bytes_per_second": sum(sizes) / seconds,
        "server_mb_at_each_eighth": resident,
        "rows_in_use_afterwards": health["running"] + health["queued"],
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--checkpoint", required=True)
    parser.add_argument("--seconds", type=float, default=120)
    arguments = parser.parse_args()
    known = cases(
        blt.load(arguments.checkpoint, device=arguments.device), harness.text(arguments.data, 10_000)
    )
    keys = [f"checkpoint={arguments.checkpoint}", f"device={arguments.device}", "port=0", f"api_key={KEY}"]
    with subprocess.Popen(
        [sys.executable, "-m", "blt", "serve", *keys], stderr=subprocess.PIPE, text=True
    ) as server:
        assert server.stderr
        try:
            url = next(line.split()[-1] for line in server.stderr if line.startswith("Serving"))
            results = asyncio.run(crowd(url, known, psutil.Process(server.pid), arguments.seconds))
        finally:
            server.terminate()
        sys.stderr.write(server.stderr.read())
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
