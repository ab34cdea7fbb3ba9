import csv
import gzip
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from blt import BLTError
from blt.data.files import opened
from blt.data.files.discovery import find_files
from tests.data.reading import COMPRESSORS, read, write_arrow, written

TEXTS = ["007", "NA", "2024-01-02", 'a, "b";\tc', "two\r\nlines\n", " é字\u2028 ", "null"]
EXPECTED = [text.encode() for text in TEXTS]
ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
TABLE = pa.Table.from_pylist(ROWS)


def delimited(delimiter, line_end="\r\n", header=("id", "text")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=line_end).writerows([header, *enumerate(TEXTS)])
    return text.getvalue()


JSONL = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
FILES = {
    "a.jsonl": JSONL.encode(),
    "windows.jsonl": ("\ufeff" + JSONL.replace("\n", "\r\n\r\n") + "\r\n").encode(),
    "a.json": json.dumps(ROWS, indent=1).encode(),
    "strings.json": json.dumps(TEXTS).encode(),
    "lines.json": JSONL.encode(),
    "a.csv": delimited(",").encode(),
    "excel.CSV": ("\ufeff" + delimited(",", header=("ID", "Text ")) + ",\r\n\r\n").encode(),
    "a.tsv": delimited("\t").encode(),
    "file.arrow": written(write_arrow, TABLE, opener=pa.ipc.new_file),
    "stream.arrow": written(write_arrow, TABLE),
    "a.parquet": written(pq.write_table, TABLE),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_every_format_gives_the_cells_as_typed(name, suffix):
    assert read(name + suffix, COMPRESSORS[suffix](FILES[name])) == EXPECTED


@pytest.mark.parametrize("chunk", [1, 7, 50])
def test_a_json_array_is_read_across_chunks(chunk, monkeypatch):
    monkeypatch.setattr(opened, "CHUNK", chunk)
    assert read("a.json", FILES["a.json"]) == EXPECTED


def test_text_is_stored_as_it_is_however_it_is_split():
    data = b"\xef\xbb\xbfone\r\ntwo\xff\r\n\r\n\x01three\x85\n"
    assert read("a.txt", data) == [data]
    assert read("a.txt", documents="line") == [b"\xef\xbb\xbfone\r\n", b"two\xff\r\n\r\n", b"\x01three\x85\n"]
    assert read("a.txt", documents="paragraph") == [b"\xef\xbb\xbfone\r\ntwo\xff\r\n\r\n", b"\x01three\x85\n"]


def test_raw_mode_unpacks_and_does_not_parse():
    assert read("a.jsonl.gz", gzip.compress(b"{\0"), format="raw") == [b"{\0"]


def test_numbers_are_the_same_text_in_json_as_in_csv():
    keys = {"prompt_column": "q", "response_column": "a"}
    rows = '{"q": "2+2=", "a": 4}\n{"q": 1, "a": 0.5}\n{"q": "Odd? ", "a": false}'
    assert read("a.jsonl", rows, **keys) == read("a.csv", "q,a\n2+2=,4\n1,0.5\nOdd? ,false", **keys)


@pytest.mark.parametrize(
    ("name", "content", "key", "options"),
    [
        ("a.csv", delimited(";"), "data.delimiter", {"delimiter": ";"}),
        ("a.csv", "Export\r\n" + delimited(","), "data.skip_lines", {"skip_lines": 1}),
        ("a.csv", "My export,\r\n" + delimited(","), "data.skip_lines", {"skip_lines": 1}),
        ("a.csv", delimited(",", header=("id", "body")), "'id', 'body'", {"column": "body"}),
        ("a.csv", delimited(",").encode("utf-16"), "data.encoding", {"encoding": "utf-16"}),
        ("a.jsonl", JSONL.encode("utf-16"), "data.encoding", {"encoding": "utf-16"}),
        ("a.jsonl", JSONL.replace('"text"', '"url": "x", "body"'), "data.column", {"column": "body"}),
    ],
)
def test_an_unclear_file_names_the_key_that_reads_it(name, content, key, options):
    with pytest.raises(BLTError, match=key):
        read(name, content)
    assert read(name, **options) == EXPECTED


def test_a_lone_text_column_is_found_under_any_name():
    assert read("a.jsonl", JSONL.replace('"text"', '"body"')) == EXPECTED
    assert read("a.csv", "body\none\ntwo\n") == [b"one", b"two"]
    assert read("a.tsv", 'text\n"Go," he said\n', quoted=False) == [b'"Go," he said']


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": \n', r"a\.jsonl, line 3: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"other": "b"}', "line 2: the field 'text' is missing"),
        ("a.jsonl", '{"text": "a"}\n{"text": [7]}', "line 2: expected text"),
        ("a.jsonl", '{"text": "a"}\n{"text": "字'.encode()[:-1], "line 2: the file is cut short"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2: .* The file is cut short"),
        ("a.jsonl", '{"text": "\\ud800"}', "line 1: .* surrogate"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\xff"}', "line 2: not valid UTF-8"),
        ("a.jsonl", "[" * 100_000, "line 1: not valid JSON"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: not valid JSON"),
        ("a.json", '[{"text": "a"},\n\n{"text": "b', "line 3: not valid JSON"),
        ("a.csv", "id,text\n1,a\n2,b,c\n", "line 3: 3 cells"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 3: broken quoting"),
        ("a.parquet", FILES["a.parquet"][:-20], "truncated or damaged"),
        ("a.arrow", FILES["stream.arrow"][:-30], "truncated or damaged"),
        ("a.zip", b"PK", "data.format=raw"),
        ("a.txt", b"", "is empty"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_file_is_an_error_with_its_place(name, content, message):
    with pytest.raises(BLTError, match=message):
        read(name, content)


@pytest.mark.parametrize("suffix", list(COMPRESSORS)[1:])
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_truncated_archive_is_an_error_and_a_concatenated_one_is_whole(name, suffix):
    archive = COMPRESSORS[suffix](JSONL.encode() + b"\n")
    assert b"".join(read(name + suffix, archive * 2)) == b"".join(read(name, (JSONL + "\n") * 2))
    with pytest.raises(BLTError, match=f"{name}{suffix} is truncated or damaged after line"):
        read(name + suffix, archive + archive[:-12])


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_a_record_over_the_limit_is_refused(name):
    with pytest.raises(BLTError, match="over the limit of 9 bytes"):
        read(name, FILES[name], max_record_bytes=9)


def test_an_endless_line_is_refused_without_reading_it_all():
    with Path("a.jsonl").open("wb") as file:
        file.truncate(2**36)
    with pytest.raises(BLTError, match=r"line 1: .*data\.max_record_bytes"):
        read("a.jsonl", max_record_bytes=1000)


def test_empty_records_are_counted(caplog):
    assert read("a.jsonl", '{"text": ""}\n{"text": "a"}\n{"text": null}') == [b"a"]
    assert "skipped 2 empty records" in caplog.text


def test_folders_and_globs_leave_out_hidden_files():
    for name in ("d/b.txt", "d/sub/a.txt", "d/[x].md", "d/.git/c.txt", "d/.DS_Store"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
    assert read("d") == [b"d/[x].md", b"d/b.txt", b"d/sub/a.txt"]
    assert read("d/**/*.txt") == [b"d/b.txt", b"d/sub/a.txt"]
    assert read("d/[x].md") == [b"d/[x].md"]


def test_the_built_in_corpus_is_the_standard_library():
    files = find_files(None)
    assert Path(csv.__file__) in files
    assert 7e6 < sum(file.stat().st_size for file in files) < 14e6


@pytest.mark.parametrize(
    ("name", "content", "options", "key"),
    [
        ("chat.jsonl", '{"id": "a1", "messages": ["hello"]}', {}, "data.column"),
        ("null.jsonl", '{"id": "a1", "body": null}', {}, "data.column"),
        ("wrapped.json", '{"version": "1.1", "data": ["hello"]}', {}, "data.column"),
        ("titled.csv", "Reviews\nid;review\n1;good\n", {}, "data.skip_lines"),
        ("a.jsonlines", '{"text": "hello"}', {"column": "text"}, "data.format"),
    ],
)
def test_what_is_not_the_text_is_never_taken_for_it(name, content, options, key):
    with pytest.raises(BLTError, match=key):
        read(name, content, **options)


def test_zstd_with_the_largest_window_is_read():
    options = zstandard.ZstdCompressionParameters(window_log=31, enable_ldm=True)
    packer = zstandard.ZstdCompressor(compression_params=options).compressobj()
    packed = packer.compress(text := b"far apart " * 2**18) + packer.flush()
    assert zstandard.get_frame_parameters(packed).window_size == 2**31
    assert b"".join(read("a.txt.zst", packed * 2)) == text * 2
