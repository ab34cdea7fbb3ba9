"""Time and memory of building byte stores, and of starting to train on a small and a huge one. Linux only."""

import json
import tempfile
from pathlib import Path

import harness
import numpy as np

from blt.data.building import StoreBuilder
from blt.data.config import Source
from blt.files import read_json, write_json

MB = 10**6


def build(path, cache):
    StoreBuilder(cache).corpus(Source(str(path)))


def building(folder, text, name, size, files):
    path = folder / "data"
    path.mkdir()
    if name.endswith("jsonl"):
        pieces = (text[start : start + 4000].decode(errors="ignore") for start in range(0, len(text), 4000))
        text = "".join(json.dumps({"text": piece}) + "\n" for piece in pieces).encode()
    for index in range(files):
        with (path / f"{index}.{name}").open("wb") as file:
            file.writelines([text] * round(size / files / len(text)))
    size = sum(file.stat().st_size for file in path.iterdir())
    seconds, memory = harness.in_new_process(build, path, folder / "cache")
    return {
        "mb": size / MB,
        "seconds": seconds,
        "mb_per_second": size / MB / seconds,
        "extra_memory_mb": memory / MB,
    }


def train(*arguments):
    harness.command("train", "experiment=smoke", "trainer.progress_bar=false", *arguments)


def starting(folder, text, size):
    """Stretches a real store to `size` bytes with sparse files, in documents of a megabyte."""
    (folder / "a.txt").write_bytes(text[:900_000])
    (folder / "b.txt").write_bytes(text[-20_000:])
    shard = StoreBuilder(folder).whole(Source(str(folder / "a.txt"))).shards[0].stem
    documents, manifest = size // MB, read_json(shard.parent / "manifest.json")
    with shard.with_suffix(".bytes").open("rb+") as file:
        file.truncate(size)
    (np.arange(documents + 1) * (MB + 1)).tofile(shard.with_suffix(".starts"))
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


def main():
    arguments = harness.parser(__doc__).parse_args()
    text, results = harness.text(arguments.data, MB), {}
    cases = {
        "text, 200 MB": (building, "txt", 200 * MB, 200),
        "text, 2 GB": (building, "txt", 2000 * MB, 2000),
        "one file, 2 GB": (building, "txt", 2000 * MB, 1),
        "jsonl, 200 MB": (building, "jsonl", 200 * MB, 1),
        "start on 10 MB": (starting, 10 * MB),
        "start on 100 GB": (starting, 100_000 * MB),
    }
    for name, (measure, *case) in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            results[name] = measure(Path(folder), text, *case)
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
