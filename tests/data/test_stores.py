import errno
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from blt import BLTError
from blt.data import build, shard
from blt.data.config import Source
from blt.data.entropy_store import EntropyStore
from blt.data.rows import Grid, Mixture
from blt.patching.entropy import EntropyPatcher
from tests import zoo
from tests.commands import TEXT
from tests.data.reading import BUILDER, contents

CPU = torch.device("cpu")


def write_files(numbers):
    Path("d").mkdir(exist_ok=True)
    for number in numbers:
        Path(f"d/{number:03}.txt").write_text(f"document {number} " * 5)


def shards():
    return [path for path in Path("cache/bytes").iterdir() if path.is_dir() and path.name[0] != "."]


def test_the_held_out_split_is_disjoint_and_survives_adding_files():
    write_files(range(0, 400, 2))
    before = BUILDER.corpus(Source("d"))
    write_files(range(1, 400, 2))
    after = BUILDER.corpus(Source("d"))
    assert set(contents(before.valid)) < set(contents(after.valid))
    assert set(contents(before.train)) < set(contents(after.train))
    assert len({*contents(after.train), *contents(after.valid)}) == 400
    assert len(contents(after.train)) + len(contents(after.valid)) == 400
    assert 8 < len(contents(after.valid)) < 40


@pytest.mark.parametrize("size", [20_000, 3_000_000])
def test_one_file_gives_both_splits_and_each_byte_goes_to_one(size):
    Path("a.bin").write_bytes(data := random.Random(0).randbytes(size))
    corpus = BUILDER.corpus(Source("a.bin", format="raw"))
    assert b"".join(sorted([*contents(corpus.train), *contents(corpus.valid)], key=data.index)) == data
    assert 0.02 < len(corpus.valid) / size < 0.1


def test_a_lone_document_that_falls_to_validation_still_trains():
    for number in range(12):
        Path("a.txt").write_text(f"{number}" * 999)
        assert len(BUILDER.corpus(Source("a.txt", valid_fraction=0.5)).train) >= 499


def test_changed_data_is_never_served_from_an_old_store():
    (file := Path("a.txt")).write_text("first")
    status, old = file.stat(), BUILDER.whole(Source("a.txt"))
    while file.stat().st_ctime_ns == status.st_ctime_ns:
        file.write_text("other")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    new = BUILDER.whole(Source("a.txt"))
    assert (contents(old), contents(new)) == ([b"first"], [b"other"])
    assert old.digest != new.digest


def test_a_full_disk_leaves_no_shard_and_the_build_carries_on(monkeypatch):
    write_files(range(9))
    monkeypatch.setattr(build, "SHARD_BYTES", 150)
    written, write = [], shard._Split.write

    def write_until_full(self, chunk):
        written.append(chunk)
        if len(written) == 5:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, chunk)

    monkeypatch.setattr(shard._Split, "write", write_until_full)
    with pytest.raises(OSError, match="No space"):
        BUILDER.whole(Source("d"))
    assert len(shards()) == 1
    assert contents(BUILDER.whole(Source("d"))) == [file.read_bytes() for file in sorted(Path("d").iterdir())]
    assert len(written) == 5 + 6


@pytest.mark.slow
def test_two_jobs_and_parallel_workers_build_one_right_store(monkeypatch):
    write_files(range(60))
    monkeypatch.setattr(build, "SHARD_BYTES", 1000)
    with ThreadPoolExecutor() as pool:
        stores = list(
            pool.map(lambda workers: replace(BUILDER, workers=workers).whole(Source("d")), [1, 1, 2])
        )
    assert [contents(store) for store in stores] == [
        [file.read_bytes() for file in sorted(Path("d").iterdir())]
    ] * 3
    assert len(shards()) == len(stores[0].shards) == 4


def test_pairs_are_packed_whole_with_loss_on_the_response(caplog):
    pairs = [{"q": "Q" * (index % 7), "a": "a" * (1 + index % 5)} for index in range(40)] + [
        {"q": "Q" * 30, "a": "a"}
    ]
    Path("p.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    source, builder = Source("p.jsonl", prompt_column="q", response_column="a"), replace(BUILDER, context=16)
    with pytest.raises(BLTError, match=r"p\.jsonl:41: this pair needs 32 positions"):
        builder.whole(source)
    grid = Grid(builder.whole(replace(source, skip_long_pairs=True)), 16, seed=0)
    assert "skipped 1 pairs longer than the context" in caplog.text
    assert max(sum(map(len, grid.segments(row))) for row in range(grid.rows)) <= 16
    batch = Mixture([grid], [1]).batch(range(grid.rows))
    assert sorted(batch.segments.lengths) == sorted(len(pair["q"] + pair["a"]) + 1 for pair in pairs[:40])
    assert batch.scored.equal(batch.targets != ord("Q") + 4)


@pytest.mark.parametrize("name", ["global", "newline_reset"])
def test_stored_entropies_are_the_live_ones_for_just_the_blocks_read(name):
    Path("a.txt").write_bytes(TEXT[:9001])
    mixture, patcher = (
        Mixture([grid := Grid(BUILDER.whole(Source("a.txt")), 48, seed=0)], [1]),
        zoo.patcher(name),
    )
    live = mixture.batch(range(100))
    mixture = mixture.with_entropies([store := EntropyStore(Path("cache"), grid, patcher.entropy_pass())])
    store.fill(grid.order.blocks(100), patcher.entropy_pass(), CPU)
    assert len(list(store.folder.rglob("*.f16"))) == 100 < grid.rows
    stored, entropies = mixture.batch(range(100)), patcher.entropies(live)
    torch.testing.assert_close(stored.entropies, entropies, atol=2e-3, rtol=0)
    clear = (entropies - patcher.config.threshold).abs() > 2e-3
    assert patcher(stored)[clear].equal(patcher(live)[clear])


def test_the_entropy_store_is_keyed_by_what_changes_entropies_and_nothing_else():
    def folder(text="text", context=48, source=zoo.patcher("global").source, seed=0, **options):  # noqa: B008
        Path("a.txt").write_text(text)
        patcher = EntropyPatcher(replace(zoo.patcher("global").config, **options), source)
        return EntropyStore(
            Path("cache"), Grid(BUILDER.whole(Source("a.txt")), context, seed), patcher.entropy_pass()
        ).folder

    assert folder() == folder(rule="monotonic", patch_size=8, threshold=1.0, max_length=9, seed=1)
    others = [
        folder(text="texts"),
        folder(context=24),
        folder(source=zoo.initialised(zoo.BYTE_LM, 2)),
        folder(reset_at_newline=True),
    ]
    assert len({folder(), *others}) == 5


def test_a_validation_file_among_the_training_files_is_refused():
    write_files(range(3))
    with pytest.raises(BLTError, match=r"001\.txt is in both"):
        BUILDER.corpus(Source("d", valid_path="d/001.txt"))


def test_a_few_stray_bytes_are_not_the_whole_validation_set():
    Path("d").mkdir()
    Path("d/book.txt").write_bytes(TEXT[:50_000])
    for number in range(60):
        Path(f"d/{number}.txt").write_text(f"{number}")
    assert len(BUILDER.corpus(Source("d")).valid) > 2000
