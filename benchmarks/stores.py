"""Time and memory of building and checking byte stores, and of starting on a small and a huge one. Linux only."""

import json
import os
import tempfile
import time
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import harness
import numpy as np

from blt.data import overlap
from blt.data.build import StoreBuilder
from blt.data.config import DataConfig, Source
from blt.data.store import BLOCK, sums_file, sums_size, write_sums
from blt.io.files import read_json, write_json

MB = 10**6
Figures = dict[str, float]


def write_files(folder: Path, text: bytes, ending: str, size: int, files: int) -> int:
    """Each megabyte is the text under another substitution of letters, so that none is a copy. Returns the size."""
    folder.mkdir()
    rng, letters = np.random.default_rng(0), np.arange(ord("a"), ord("z") + 1, dtype=np.uint8)
    if ending == "jsonl":
        pieces = (text[start : start + 4000].decode(errors="ignore") for start in range(0, len(text), 4000))
        text = "".join(json.dumps({"text": piece}, ensure_ascii=False) + "\n" for piece in pieces).encode()
        letters = np.setdiff1d(letters, list(b"textbfnru")).astype(
            np.uint8
        )  # Those of the key and of escapes.
    for index in range(files):
        with (folder / f"train-{index}.{ending}").open("wb") as file:
            for _ in range(round(size / files / len(text))):
                file.write(
                    text.translate(bytes.maketrans(letters.tobytes(), rng.permutation(letters).tobytes()))
                )
    os.sync()
    return sum(file.stat().st_size for file in folder.iterdir())


def build_and_check(folder: Path) -> None:
    start = time.perf_counter()
    corpus = StoreBuilder(folder).corpus(Source(str(folder / "data")))
    built = time.perf_counter()
    overlap.without_copies({"data": corpus}, DataConfig(), folder)
    write_json(folder / "seconds.json", {"build": built - start, "check": time.perf_counter() - built})


def building(ending: str, size: int, files: int, folder: Path, text: bytes) -> Figures:
    size = write_files(folder / "data", text, ending, size, files)
    _, memory = harness.in_new_process(build_and_check, folder)
    seconds = read_json(folder / "seconds.json")
    return {
        "mb": size / MB,
        "seconds": seconds["build"],
        "mb_per_second": size / MB / seconds["build"],
        "time_with_overlap_check": 1 + seconds["check"] / seconds["build"],
        "extra_memory_mb": memory / MB,
    }


def two_workers(key: str, size: int, folder: Path, text: bytes) -> Figures:
    """`key` says whether the files are read as local ones, or streamed as a hub dataset."""
    write_files(folder / "data", text, "jsonl", size, 8)
    source: Any = {key: str(folder / "data")}

    def build(workers: int) -> None:
        with tempfile.TemporaryDirectory(dir=folder) as cache:
            StoreBuilder(Path(cache), workers=workers).corpus(Source(**source))

    seconds = harness.race(
        {workers: partial(build, workers) for workers in (1, 2)}, harness.CPU, 3, warm_ups=0
    )
    return {"seconds_alone": seconds[1], "speed_of_two": seconds[1] / seconds[2]}


def train(*arguments: str) -> None:
    """Without the overlap check's pass, which is made once for all runs and is timed with the building."""
    with mock.patch.object(overlap, "_find", return_value=[{"share": 0.0, "kept": None, "by_source": [0.0]}]):
        harness.command("train", "experiment=smoke", "trainer.progress_bar=false", *arguments)


def starting(size: int, folder: Path, text: bytes) -> Figures:
    """Stretches a real store to `size` bytes of zeros, in a sparse file and in documents of a megabyte."""
    (folder / "a.txt").write_bytes(text[:900_000])
    (folder / "b.txt").write_bytes(text[-20_000:])
    shard = StoreBuilder(folder).whole(Source(str(folder / "a.txt"))).shards[0].stem
    documents, manifest = size // MB, read_json(shard.parent / "manifest.json")
    with shard.with_suffix(".bytes").open("wb") as file:
        file.truncate(size)
    sums = np.full(sums_size(size) // 4, zlib.crc32(bytes(BLOCK)), "<u4")
    sums[-1] = zlib.crc32(bytes(size % BLOCK or BLOCK))
    sums.tofile(sums_file(shard.with_suffix(".bytes")))
    (np.arange(documents + 1) * (MB + 1)).tofile(shard.with_suffix(".starts"))
    write_sums(shard.with_suffix(".starts"))
    manifest["train"] |= {"documents": documents, "bytes": size}
    write_json(shard.parent / "manifest.json", manifest)
    paths = (
        f"data.path={folder}/a.txt",
        f"data.valid_path={folder}/b.txt",
        f"cache_dir={folder}",
        f"run_dir={folder}/run",
    )
    seconds, memory = harness.in_new_process(train, *paths, "patcher=strided", "trainer.max_steps=1")
    return {"seconds": seconds, "extra_memory_mb": memory / MB}


def main() -> None:
    arguments = harness.parser(__doc__).parse_args()
    text, results = harness.text(arguments.data, MB), {}
    cases: dict[str, Callable[[Path, bytes], Figures]] = {
        "text, 200 MB": partial(building, "txt", 200 * MB, 200),
        "text, 2 GB": partial(building, "txt", 2000 * MB, 2000),
        "one file, 2 GB": partial(building, "txt", 2000 * MB, 1),
        "jsonl, 200 MB": partial(building, "jsonl", 200 * MB, 1),
        "jsonl, 1.1 GB": partial(two_workers, "path", 1100 * MB),
        "hub stream, 1.1 GB": partial(two_workers, "hub", 1100 * MB),
        "start on 10 MB": partial(starting, 10 * MB),
        "start on 100 GB": partial(starting, 100_000 * MB),
    }
    for name, measure in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            results[name] = measure(Path(folder), text)
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
