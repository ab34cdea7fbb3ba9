"""Damage to a file or a store is an error or is mended, and never other text."""

import io
import json
import random
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from blt import BLTError
from blt.data.config import Source
from blt.data.entropy_store import EntropyStore
from blt.data.files.formats import read_file
from blt.data.rows import Grid
from blt.data.store import mapped
from tests import zoo
from tests.commands import TEXT, read_json
from tests.data.reading import BUILDER, COMPRESSORS, FAULTS, contents, put, read, write_arrow, written

TEXTS = [TEXT[start : start + 40].decode() for start in range(0, 480, 40)]
TABLE = pa.table({"n": range(12), "text": TEXTS})
LINES = [json.dumps({"text": text}).encode() + b"\n" for text in TEXTS]


def as_csv(delimiter):
    rows = ('"' + text.replace('"', '""') + '"' for text in ["text", *TEXTS])
    return "".join(f"0{delimiter}{row}\n" for row in rows).encode()


PLAIN = {
    "a.txt": "".join(TEXTS).encode(),
    "a.jsonl": b"".join(LINES),
    "a.json": json.dumps(TABLE.to_pylist()).encode(),
    "a.csv": as_csv(","),
    "a.tsv": as_csv("\t"),
    "a.parquet": written(pq.write_table, TABLE, row_group_size=5, write_page_checksum=True),
    "stream.arrow": written(write_arrow, TABLE),
    "file.arrow": written(write_arrow, TABLE, opener=pa.ipc.new_file),
}
PACKERS = {suffix: compress for suffix, compress in COMPRESSORS.items() if suffix}
ARCHIVES = {name + suffix: pack(data) for name, data in PLAIN.items() for suffix, pack in PACKERS.items()}
CONCATENATED = {f"parts.jsonl{suffix}": b"".join(map(pack, LINES[:3])) for suffix, pack in PACKERS.items()}
WITH_CHECKSUMS = ARCHIVES | CONCATENATED | {"a.parquet": PLAIN["a.parquet"]}
WITH_END_MARKS = ARCHIVES | {
    name: PLAIN[name] for name in ("a.json", "a.parquet", "stream.arrow", "file.arrow")
}


def documents(name, content):
    put(name, content)
    records = [(b"".join(each.chunks), each.broken) for each in read_file(Path(name), Source())]
    if broken := [cause for _, cause in records if cause]:
        raise BLTError(broken[0])
    return [text for text, _ in records]


def assert_error_or_same(name, whole, damaged):
    expected = documents(name, whole)
    assert expected
    for content in damaged:
        try:
            outcome = documents(name, content)
        except BLTError as error:
            outcome = expected if name in str(error) else error
        assert outcome == expected


def flipped(data, bit):
    return data[: bit // 8] + bytes([data[bit // 8] ^ 1 << bit % 8]) + data[bit // 8 + 1 :]


def some_of(count):
    """Both ends, where the marks are, and a seeded sample of the rest."""
    return {*range(8), *range(count - 16, count), *random.Random(count).sample(range(count), 40)}


@pytest.mark.parametrize("name", WITH_CHECKSUMS)
def test_a_flipped_bit_gives_an_error_or_the_same_documents(name):
    data = WITH_CHECKSUMS[name]
    assert_error_or_same(name, data, (flipped(data, bit) for bit in some_of(8 * len(data))))


@pytest.mark.parametrize("name", WITH_END_MARKS)
def test_a_cut_gives_an_error_or_the_same_documents(name):
    data = WITH_END_MARKS[name]
    assert_error_or_same(name, data, (data[:size] for size in some_of(len(data)) - {0}))


def test_an_arrow_stream_that_is_cut_between_batches_is_an_error():
    stream, sizes = io.BytesIO(), []
    with pa.ipc.new_stream(stream, TABLE.schema) as writer:
        for batch in TABLE.to_batches(4):
            writer.write_batch(batch)
            sizes.append(stream.tell())
    for size in sizes:
        with pytest.raises(BLTError, match="end mark"):
            documents("a.arrow", stream.getvalue()[:size])


@pytest.mark.parametrize("skip_broken", [False, True])
def test_a_damaged_later_stream_is_not_taken_for_junk(skip_broken):
    with pytest.raises(BLTError, match=r"rows\.jsonl\.bz2 is truncated or damaged"):
        read(FAULTS / "damaged-bz2/rows.jsonl.bz2", skip_broken=skip_broken)


TEXT_TYPES = [pa.string(), pa.large_string(), pa.binary(), pa.dictionary(pa.int8(), pa.string())]


@settings(max_examples=100)
@given(
    st.data(), st.sampled_from(["a.parquet", "a.arrow", "a.jsonl", "a.json"]), st.booleans(), st.booleans()
)
@pytest.mark.slow
def test_no_order_or_type_changes_which_column_is_the_text(data, name, is_named, has_ids):
    order, text = data.draw(st.permutations(range(4))), "text" if is_named else "body"
    values = {text: ["one", None, "two", "3"], "n": [1, None, 3, 4]}
    values |= {"id": [None, "x1", "x2", None]} if has_ids else {}
    types = TEXT_TYPES if name in ("a.parquet", "a.arrow") else [pa.string()]
    columns = {
        key: pa.array(
            [values[key][row] for row in order], None if key == "n" else data.draw(st.sampled_from(types))
        )
        for key in data.draw(st.permutations(list(values)))
    }
    table = pa.table(columns)
    rows = table.to_pylist()
    if data.draw(st.booleans()):  # Many writers leave nulls out.
        rows = [{key: value for key, value in row.items() if value is not None} for row in rows]
    content = {
        "a.parquet": lambda: written(pq.write_table, table),
        "a.arrow": lambda: written(write_arrow, table),
        "a.jsonl": lambda: "\n".join(map(json.dumps, rows)),
        "a.json": lambda: json.dumps(rows),
    }[name]()
    try:
        outcome = sorted(read(name, content, skip_broken=True))
    except BLTError as error:
        outcome = "asks" if "Set data.column" in str(error) else error
    if has_ids and not is_named:
        assert outcome == "asks"
    else:  # JSON has no schema, so its first row may leave the question open.
        assert outcome == [b"3", b"one", b"two"] or (outcome == "asks" and "json" in name)


def spoil(file, start, size=16):
    with file.open("rb+") as stream:
        stream.seek(start)
        stream.write(bytes(size))
    mapped.cache_clear()


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("train.bytes", lambda file: spoil(file, 40_000)),
        ("train.starts", lambda file: spoil(file, 800)),
        ("train.bytes.crc", lambda file: spoil(file, 4, 4)),
        ("train.bytes", lambda file: file.write_bytes(b"x")),
        ("train.starts", Path.unlink),
        ("manifest.json", lambda file: spoil(file, 0)),
    ],
)
def test_a_damaged_store_is_noticed_and_rebuilt(file, damage, caplog):
    expected = read("a.txt", TEXT[:60_000], documents="line")
    damage(next(Path("cache/bytes").glob(f"*/{file}")))
    mapped.cache_clear()
    assert read("a.txt", documents="line") == expected
    assert "is damaged, and is being built again" in caplog.text


@pytest.mark.parametrize("is_damaged", [False, True])
def test_preparing_checks_a_store_of_version_1_and_gives_it_checksums(is_damaged, caplog):
    expected = read("a.txt", TEXT[:60_000], documents="line")
    (manifest,) = Path("cache/bytes").glob("*/manifest.json")
    sums = {file: file.read_bytes() for file in manifest.parent.glob("*.crc")}
    for file in sums:
        file.unlink()
    kept = {
        key: value
        for key, value in read_json(manifest).items()
        if key in ("train", "valid", "empty", "too_long")
    }
    manifest.write_text(json.dumps(kept | {"format_version": 1}))
    assert read("a.txt", documents="line") == expected
    assert not any(map(Path.exists, sums))
    if is_damaged:
        spoil(manifest.with_name("train.bytes"), 40_000)
    assert (
        contents(replace(BUILDER, adds_checksums=True).whole(Source("a.txt", documents="line"))) == expected
    )
    assert {file: file.read_bytes() for file in sums} == sums
    assert ("is damaged" in caplog.text) == is_damaged


def test_only_what_is_read_is_checked(caplog):
    read("a.txt", TEXT[:90_000])
    spoil(next(Path("cache/bytes").glob("*/train.bytes")), 80_000)
    store = BUILDER.whole(Source("a.txt"))
    assert contents(store.split_at(1000)[0]) == [TEXT[:1000]]
    assert "damaged" not in caplog.text
    put("a.txt", "other text")
    with pytest.raises(BLTError, match="changed"):
        contents(store)


def test_a_damaged_entropy_block_is_noticed_and_computed_again(caplog):
    put("a.txt", TEXT[:500])
    grid, entropy = Grid(BUILDER.whole(Source("a.txt")), 48, seed=0), zoo.patcher("global").entropy_pass()
    store = EntropyStore(Path("cache"), grid, entropy)
    store.fill(grid.order.blocks(grid.rows), entropy, torch.device("cpu"))
    expected = store.row(3).copy()
    spoil(next(store.folder.rglob("3.f16")), 10)
    assert store.row(3) == pytest.approx(expected, abs=2e-3)
    assert store.row(3) == pytest.approx(expected, abs=2e-3)
    assert caplog.text.count("is damaged") == 1
