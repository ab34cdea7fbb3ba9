import json
import socket
from dataclasses import replace
from pathlib import Path

import datasets
import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from blt import BLTError
from blt.data import build, hub, shard
from blt.data.config import Source
from tests import commands
from tests.data.reading import BUILDER, COMPRESSORS, contents, written
from tests.data.stand_in_hub import NAME, Hub

SOURCE = Source(hub=NAME)
ROWS = [b"row %04d " % index + commands.TEXT[index * 20 :][:11] for index in range(1200)]


def files(rows, form="jsonl", count=4):
    size = len(rows) // count
    parts = [[row.decode() for row in rows[start : start + size]] for start in range(0, len(rows), size)]
    return {
        f"train-{number}.{form}": written(pq.write_table, pa.table({"text": part}), row_group_size=100)
        if form == "parquet"
        else "".join(json.dumps({"text": text}) + "\n" for text in part).encode()
        for number, part in enumerate(parts)
    }


@pytest.fixture
def server(monkeypatch, tmp_path):
    """The libraries have read their environment already, so their settings are changed in place."""
    with Hub() as server:
        server.commit(files(ROWS))
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {
            huggingface_hub.constants: {
                "ENDPOINT": server.url,
                "HUGGINGFACE_CO_URL_TEMPLATE": template,
                "HF_HUB_CACHE": str(tmp_path / "hf"),
            },
            datasets.config: {
                "HF_ENDPOINT": server.url,
                "HUB_DATASETS_URL": server.url + "/datasets/{repo_id}/resolve/{revision}/{path}",
                "HF_DATASETS_CACHE": tmp_path / "hf",
                "HF_UPDATE_DOWNLOAD_COUNTS": False,
                "USE_PARQUET_EXPORT": False,
                "STREAMING_READ_MAX_RETRIES": 1,
                "STREAMING_READ_RETRY_INTERVAL": 0,
            },
        }
        for module, values in settings.items():
            for key, value in (values | {"HF_HUB_OFFLINE": False}).items():
                monkeypatch.setattr(module, key, value)
        monkeypatch.setattr(huggingface_hub.utils._http.time, "sleep", lambda _: None)
        hosts, resolve = set(), socket.getaddrinfo
        monkeypatch.setattr(
            socket,
            "getaddrinfo",
            lambda host, *rest, **keys: hosts.add(host) or resolve("127.0.0.1", *rest, **keys),
        )
        monkeypatch.setattr(hub, "FIRST_SHARD_BYTES", 2000)
        monkeypatch.setattr(build, "SHARD_BYTES", 2000)
        yield server
        server.shutdown()
    assert hosts == {"127.0.0.1"}


def manifests():
    return {file: file.stat().st_mtime_ns for file in Path("cache/bytes").glob("*/manifest.json")}


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
@pytest.mark.slow
def test_a_download_that_is_interrupted_three_times_equals_an_unbroken_one(server, form):
    server.commit(files(ROWS, form))
    unbroken = replace(BUILDER, cache_dir=Path("unbroken")).corpus(SOURCE)
    for number in (1, 2, 3):
        server.drops = lambda name, _, number=number: name == f"train-{number}.{form}"
        with pytest.raises(BLTError, match=rf"file {number + 1} of 4 failed .*\n.*again to carry on"):
            BUILDER.corpus(SOURCE)
        assert len(manifests()) >= 3 * number
    server.drops = lambda *_: False
    resumed = BUILDER.corpus(SOURCE)
    assert (resumed.train.digest, resumed.valid.digest) == (unbroken.train.digest, unbroken.valid.digest)
    assert sorted(contents(resumed.train) + contents(resumed.valid)) == ROWS


def test_a_stream_that_is_interrupted_within_a_file_carries_on_after_its_last_shard(server, monkeypatch):
    server.commit(files(ROWS, count=1))
    added, add = [], shard.ShardWriter.add

    def add_until_interrupted(self, record, origin):
        added.append(record)
        if len(added) in (250, 500, 750):
            raise KeyboardInterrupt
        add(self, record, origin)

    monkeypatch.setattr(shard.ShardWriter, "add", add_until_interrupted)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            BUILDER.whole(SOURCE)
    assert contents(BUILDER.whole(SOURCE)) == ROWS
    assert len(added) == len(ROWS) + 3 * 50


def test_raising_max_bytes_builds_only_the_new_part(server):
    assert contents(BUILDER.whole(replace(SOURCE, max_bytes=9_900))) == ROWS[:495]
    before = manifests()
    assert contents(BUILDER.whole(replace(SOURCE, max_bytes=10_300))) == ROWS[:515]
    assert before.items() < manifests().items()
    assert len(manifests()) == len(before) + 1


def test_a_store_is_found_again_by_its_commit(server):
    stores = [BUILDER.whole(replace(SOURCE, hub_revision=name)) for name in (None, "main", server.head)]
    assert stores[0].shards == stores[1].shards == stores[2].shards


@pytest.mark.slow
def test_after_prepare_nothing_calls_the_hub_and_a_run_keeps_to_its_commit(server, monkeypatch, capsys):
    first, keys = server.head, (f"data.hub={NAME}", "patcher=space")
    commands.blt("prepare", *commands.QUICK, *keys, "workers=1")
    server.commit(files(ROWS[::-1]))
    server.requests.clear()
    with monkeypatch.context() as patch:
        commands.stop_at(2, patch)
        with pytest.raises(SystemExit):
            commands.blt(*commands.training("null", *keys))
    assert not server.requests
    assert first in Path("run/blt/run.json").read_text()

    commands.blt("prepare", *commands.QUICK, *keys, "workers=1", "refresh=true")
    assert server.head in capsys.readouterr().err
    server.requests.clear()
    commands.blt(*commands.training("null", *keys))
    commands.blt("eval", "checkpoint=run")
    printed = capsys.readouterr()
    assert (first in printed.err, server.head in printed.err, server.requests) == (True, False, [])
    assert "(held out)" in printed.out


@pytest.mark.slow
@pytest.mark.parametrize("max_bytes", [None, 9_900])
def test_workers_build_the_store_that_one_process_builds(server, max_bytes):
    source = replace(SOURCE, max_bytes=max_bytes)
    alone, together = (
        BUILDER.corpus(source),
        replace(BUILDER, cache_dir=Path("other"), workers=2).corpus(source),
    )
    assert (together.train.digest, together.valid.digest) == (alone.train.digest, alone.valid.digest)


def test_an_unknown_dataset_is_an_error(server):
    with pytest.raises(BLTError, match="Cannot look up the dataset someone/else"):
        BUILDER.corpus(Source(hub="someone/else"))


def test_a_local_dataset_folder_is_streamed_up_to_max_bytes():
    Path("set").mkdir()
    for split, count in (("train", 300), ("validation", 5)):
        rows = [json.dumps({"text": f"{split} row {index:03}", "n": index}) for index in range(count)]
        Path(f"set/{split}.jsonl").write_text("\n".join(rows))
    source = Source(hub="set", hub_valid_split="validation")
    corpus = BUILDER.corpus(replace(source, max_bytes=130))
    assert contents(corpus.train) == [b"train row %03d" % index for index in range(10)]
    assert len(contents(corpus.valid)) == 5
    with pytest.raises(BLTError, match="Cannot open the dataset"):
        BUILDER.corpus(replace(source, hub_split="nowhere"))


def test_a_dataset_of_zstd_files_streams(server):
    server.commit({f"{name}.zst": COMPRESSORS[".zst"](data) for name, data in files(ROWS).items()})
    assert contents(BUILDER.whole(SOURCE)) == ROWS
