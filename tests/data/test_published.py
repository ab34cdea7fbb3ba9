"""Data in the shapes in which people publish it."""

import json
import logging
import shutil
import tracemalloc
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from blt import BLTError
from blt.data.config import Source
from blt.data.files import opened
from blt.data.files.formats import read_file
from tests import commands
from tests.data.reading import BUILDER, FAULTS, contents, put, read

NOTES = [row["text"].encode() for row in commands.read_json(FAULTS / "json-wrapped-rows/notes.json")["data"]]


@pytest.fixture(autouse=True)
def _log_facts(caplog):
    caplog.set_level(logging.INFO, "blt")


@pytest.mark.parametrize(
    ("path", "key", "options"),
    [
        ("save-to-disk-folder/saved", None, {}),
        ("headerless-csv/notes.csv", "data.header=false", {"header": False, "column": "3"}),
        ("json-wrapped-rows/notes.json", "data.rows", {"rows": "data"}),
    ],
)
def test_each_shape_gives_the_same_documents(path, key, options, caplog):
    if key:
        with pytest.raises(BLTError, match=key):
            read(FAULTS / path)
    assert read(FAULTS / path, **options) == NOTES
    assert "40 documents, 1,727 bytes" in caplog.text


def test_a_first_row_that_is_named_as_the_column_is_pointed_out(caplog):
    assert read(FAULTS / "headerless-csv/notes.csv", column=NOTES[0].decode()) == NOTES[1:]
    assert "data.header=false" in caplog.text


def test_of_several_saved_splits_only_train_is_read():
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("test", "train")}
    datasets.DatasetDict(splits).save_to_disk("saved")
    assert (read("saved"), read("saved/test"), read("saved/te*/*.arrow")) == (
        [b"train"],
        [b"test"],
        [b"test"],
    )


def test_a_categorical_column_is_a_rival_of_the_ids():
    file = FAULTS / "categorical-parquet/notes.parquet"
    with pytest.raises(BLTError, match=r"Set data\.column"):
        read(file)
    name = next(each.name for each in pq.read_schema(file) if pa.types.is_dictionary(each.type))
    assert read(file, column=name) == [text.encode() for text in pq.read_table(file)[name].to_pylist()]


def test_a_list_of_lines_is_joined():
    file, pairs = FAULTS / "list-of-lines/verses.json", list(zip(NOTES[::2], NOTES[1::2], strict=True))
    assert read(file, column="lines") == [b"\n".join(pair) for pair in pairs]
    assert read(file, column="lines", join=" / ") == [b" / ".join(pair) for pair in pairs]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("column", "text"),
    [("doc.body", b"b"), ("turns.says", b"hi\nho"), ("turns.1.says", b"ho"), ("a.b", b"dot")],
)
def test_a_nested_field_can_be_named(name, column, text):
    row = {"doc": {"body": "b", "id": "x"}, "turns": [{"says": "hi"}, {"says": "ho"}], "a.b": "dot"}
    put("a.json", json.dumps([row]))
    put("a.jsonl", json.dumps(row))
    pq.write_table(pa.Table.from_pylist([row]), "a.parquet")
    assert read(name, column=column) == [text]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_rows_may_lie_under_several_keys(name):
    value = {"v": [1], "data": [{"parts": [{"text": "a"}, {"text": "b"}]}, {"parts": [{"text": "c"}]}]}
    assert read(name, json.dumps(value), rows="data.parts") == [b"a", b"b", b"c"]
    with pytest.raises(BLTError, match="names 'date', and the keys here are: 'v', 'data'"):
        read(name, rows="date")
    with pytest.raises(BLTError, match="not valid JSON"):
        read(name, "```json", rows="data")


@pytest.mark.parametrize("chunk", [1, 5, 2**20])
@pytest.mark.parametrize("marker", ["|", "<|endoftext|>", "\n---\n"])
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_text_is_split_at_a_marker_of_any_length(chunk, marker, line_end, monkeypatch):
    monkeypatch.setattr(opened, "CHUNK", chunk)
    text = (FAULTS / "document-separator/tales.txt").read_bytes().replace(b"\r", b"")
    text = text.replace(b"|", marker.strip().encode()).replace(b"\n", line_end)
    expected = [first + line_end * 2 + second for first, second in zip(NOTES[::2], NOTES[1::2], strict=True)]
    assert [each.removesuffix(line_end) for each in read("a.txt", text, separator=marker)] == expected


def test_a_key_that_does_nothing_to_the_file_is_pointed_out(caplog):
    assert len(read(FAULTS / "document-separator/tales.txt", delimiter="|")) == 1
    assert "data.delimiter has no effect" in caplog.text
    assert "data.separator" in caplog.text


def test_stray_files_are_refused_and_can_be_left_out(caplog):
    folder = FAULTS / "stray-files-in-folder/shards"
    with pytest.raises(BLTError, match=r"extra\.txt is a Git LFS pointer"):
        read(folder)
    with pytest.raises(BLTError, match=r"\.tmp lies beside parquet files.*data\.exclude"):
        BUILDER.corpus(Source(str(folder), exclude=("extra.txt",)))
    corpus = BUILDER.corpus(Source(str(folder), exclude=("*.txt", "*.tmp")))
    assert sorted(contents(corpus.train + corpus.valid)) == sorted(read(folder / "*.parquet"))
    assert "leaves out 2 files" in caplog.text
    assert "not training on README.md" in caplog.text
    assert "Warning" not in caplog.text


@pytest.mark.parametrize(
    ("train", "valid", "unused"),
    [
        ("train.jsonl", "", "test.jsonl"),
        ("train.jsonl", "dev/0.jsonl", "test/0.jsonl README.md"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        (
            "data/train-0-of-2.jsonl data/train-1-of-2.jsonl",
            "data/validation-0-of-1.jsonl",
            "data/test-0-of-1.jsonl",
        ),
        ("train/driving_test.txt train/b.txt", "Val/a.txt", "Testing/a.txt"),
        ("news.jsonl", "newsValid.jsonl", "news_test.jsonl"),
        ("train_test_split/train.txt", "", "train_test_split/test.txt LICENSE"),
        ("model.py data.py train.py eval.py tests/test_model.py README.md", "", ""),
        ("contest.txt the_test_of_time.txt", "", ""),
        ("test-1.jsonl test-2.jsonl", "", ""),
    ],
)
def test_the_splits_that_a_folder_names_are_kept_apart(train, valid, unused, caplog):
    names = [*train.split(), *valid.split(), *unused.split()]
    for name in names:
        put(f"d/{name}", "".join(f'"<{name}> {line}"\n' for line in range(100)))

    def files_in(store):
        return {name for name in names if f"<{name}>".encode() in b"".join(contents(store))}

    corpus = BUILDER.corpus(Source("d"))
    assert files_in(corpus.train) == {*train.split()}
    assert files_in(corpus.valid) == {valid} if valid else files_in(corpus.valid) <= {*train.split()}
    assert BUILDER.validation(Source("d")).digest == corpus.valid.digest
    assert all(Path(name).name in caplog.text for name in f"{valid} {unused}".split())
    assert files_in(BUILDER.corpus(Source("d", named_splits=False)).train) == {*names}


@pytest.mark.parametrize("name", ["a.txt", "a.parquet", "a.jsonl.gz"])
def test_a_git_lfs_pointer_is_refused_by_name(name):
    with pytest.raises(BLTError, match=f"{name} is a Git LFS pointer"):
        read(name, "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")


@pytest.mark.slow
def test_outputs_and_the_cache_are_never_data(corpus):
    shutil.copytree(corpus, "text")
    before = read(".")
    commands.train(".", "run_dir=somewhere/run", "cache_dir=cache")
    put("outputs/eval/result.json", "{}")
    assert read(".") == before
    assert read("somewhere/run/*/metrics.csv", format="text") == [
        Path("somewhere/run/blt/metrics.csv").read_bytes(),
        Path("somewhere/run/entropy_lm/metrics.csv").read_bytes(),
    ]


def test_a_name_is_no_pattern_and_a_loop_of_links_gives_each_file_once():
    put("c[1]/a.txt", "named")
    put("c1/a.txt", "other")
    assert read("c[1]/*.txt") == read("c[1]") == [b"named"]
    Path("c1/loop").symlink_to(".")
    Path("c1/twin.txt").symlink_to("a.txt")
    assert read("c1/**/*.txt") == read("c1") == [b"other"]


def test_quotes_can_be_plain_text():
    assert read("a.tsv", 'id\ttext\n1\t"Go on\n2\tto the end"\n', quoted=False) == [b'"Go on', b'to the end"']


@pytest.mark.parametrize(
    ("name", "content", "options", "remedy"),
    [
        ("a.tsv", 'id\ttext\n1\t"Go on\n2\tand on\n3\tto the end"\n', {}, "data.quoted=false"),
        ("a.tsv", 'id\ttext\r1\t"a\r\r2\tb"\r', {}, "data.quoted=false"),
        ("a.csv", 'id,text\n1,"he said, hi\n2,b\n3,c"\n', {}, "data.quoted=false"),
        ("a.json", '{"data": ["a", "b"]}', {}, "set data.rows"),
        ("plot.png", b"\x89PNG\0", {}, "data.exclude.*data.format=raw"),
        ("a.txt", "text".encode("utf-16-be"), {}, "data.encoding=utf-16"),
        ("a.txt", "字节".encode("utf-16"), {}, "data.encoding=utf-16"),
        ("a.fa", ">one\nACGT", {"format": "raw"}, "Without data.format=raw"),
        ("a.warc", "WARC/1.0", {}, "WET file"),
    ],
)
def test_a_reading_that_is_likely_wrong_is_refused_unless_it_is_meant(name, content, options, remedy, caplog):
    with pytest.raises(BLTError, match=f"{name}.*{remedy}.*data.strict=false"):
        read(name, content, **options)
    assert len(read(name, strict=False, **options)) == 1
    assert "Warning" in caplog.text


@pytest.mark.parametrize(
    ("files", "options", "cause"),
    [
        ({"a.txt": "one\n---\ntwo"}, {"separator": "\\n---\\n"}, "must be a real one"),
        ({"a.jsonl": '{"text": "a"}', "ids.csv": "id\nx1"}, {}, "differ in their text column"),
        ({"a.txt": "a", "secret.txt": "b"}, {"exclude": ("secrets.txt",)}, "Did you mean 'secret.txt'"),
    ],
)
def test_so_is_a_key_that_misses_its_files(files, options, cause):
    for name, content in files.items():
        put(f"d/{name}", content)
    with pytest.raises(BLTError, match=cause):
        BUILDER.corpus(Source("d", **options))


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [("a.jsonl", '{"text": ["", null]}\n"a"', {}), ("a.txt", "\ufeff<e>\na", {"separator": "<e>"})],
)
def test_an_empty_document_is_counted(name, content, options, caplog):
    assert read(name, content, **options) == [b"a"]
    assert "skipped 1 empty" in caplog.text


def test_a_line_end_can_be_typed_with_a_backslash():
    assert read("a.jsonl", '{"text": ["a", "b"]}', join="\\n\\n") == [b"a\n\nb"]


@pytest.mark.parametrize("order", [1, -1])
def test_text_beside_content_is_a_question_in_any_order(order):
    with pytest.raises(BLTError, match=r"data\.column"):
        read("a.jsonl", "\n".join(['{"content": "a"}', '{"content": "b", "text": "c"}'][::order]))


def test_excluding_sees_through_links_and_warns_of_a_pattern_that_matches_nothing(caplog):
    put("d/shard.txt", "a" * 100)
    put("d/test.txt", "b" * 100)
    put("d/old/c.txt", "c")
    Path("d/latest").symlink_to("old")
    Path("d/broken").symlink_to("nowhere")
    with pytest.raises(BLTError, match="a broken link"):
        read("d")
    corpus = BUILDER.corpus(Source("d", exclude=("old", "broken", "test")))
    assert set(b"".join(contents(corpus.train + corpus.valid))) == set(b"a")
    assert "'test' in data.exclude matches no file" in caplog.text


def test_a_space_after_each_delimiter_is_no_text_and_a_file_with_no_rows_is_named(caplog):
    put("d/a.csv", 'id, text\n1, a\n2, "b, c"\n')
    put("d/b.csv", "")
    assert read("d") == [b"a", b"b, c"]
    assert "b.csv holds no records" in caplog.text


def test_a_carriage_return_ends_a_line():
    assert read("a.txt", b"a\rb\r\rc\r", documents="line") == [b"a\r", b"b\r\r", b"c\r"]
    assert read("a.txt", documents="paragraph") == [b"a\rb\r\r", b"c\r"]
    assert read("a.jsonl", '"a"\r"b"\r') == read("a.csv", "text\ra\rb\r") == [b"a", b"b"]


def test_a_tiny_parquet_file_of_huge_rows_is_read_in_bounded_memory():
    column = pa.DictionaryArray.from_arrays([0] * 256, ["a" * 2**22])
    pq.write_table(pa.table({"text": column}), "a.parquet", compression="zstd", store_schema=False)
    assert Path("a.parquet").stat().st_size < 1000
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        held = [pa.total_allocated_bytes() - before for _ in read_file(Path("a.parquet"), Source())]
        assert len(held) == 256
        assert max(held) + tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "content", "broken"),
    [
        (
            "a.jsonl",
            b'{"text": "a"}\n{"text\n7\n{"text": [7]}\n{"x": "y"}\n{"text": "\xff"}\n{"text": "b"}',
            5,
        ),
        ("a.csv", b"id,text\n1,a\n2,x,y\n3\n4,\xff\n5,b\n", 3),
    ],
)
def test_broken_records_are_skipped_and_counted_on_request(name, content, broken, caplog):
    with pytest.raises(BLTError, match=r"line \d"):
        read(name, content)
    for _ in range(2):  # The second finds the store built.
        caplog.clear()
        assert read(name, skip_broken=True) == [b"a", b"b"]
        assert f"skipped {broken} broken records. The first: " in caplog.text


def test_one_large_file_holds_out_about_what_was_asked(caplog):
    for number in range(8):
        put("a.txt", (str(number).encode() + commands.TEXT * 12)[:1_260_000])
        corpus = BUILDER.corpus(Source("a.txt"))
        share = len(corpus.valid) / (len(corpus.train) + len(corpus.valid))
        assert 0.035 <= share <= 0.07
        assert f"{share:.2%} is held out" in caplog.text


def test_prepare_shows_documents_as_they_will_be_trained_on(capsys):
    put("a.jsonl", "".join(json.dumps({"id": n, "body": f"[b]row\x1b {n}"}) + "\n" for n in range(99)))
    commands.blt("prepare", "data.path=a.jsonl", "show=2", "workers=1")
    printed = capsys.readouterr()
    assert printed.out.count("[b]row") == 2
    assert "\x1b " not in printed.out
    assert "1 file (1 .jsonl), column 'body': 99 documents" in printed.err
