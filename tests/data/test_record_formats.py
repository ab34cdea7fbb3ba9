"""FASTA, FASTQ and WET."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blt import BLTError
from tests.data.reading import COMPRESSORS, read

FASTA = ">one é\nACGT\nacNN\n\n>two\nTT\n"
FASTQ = "@one\nACGTacNN\n+\n;IIII@+I\n@none\n\n+\n\n@two\nTT\n+two\n+I\n"
SEQUENCES = [b"ACGTacNN", b"TT"]


def warc(kind, text):
    fields = f"WARC-Type: {kind}\r\nWARC-Target-URI: http://example.org/\r\nContent-Length: {len(text)}"
    return f"WARC/1.0\r\n{fields}\r\n\r\n".encode() + text + b"\r\n\r\n"


PAGES = ["A page.\nWARC/1.0\n字".encode(), b"Another."]
RECORDS = [warc("warcinfo", b"format: WET"), *(warc("conversion", each) for each in PAGES)]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_each_record_is_a_document(suffix):
    pack = COMPRESSORS[suffix]
    assert (
        read(f"a.fna{suffix}", pack(FASTA.encode()))
        == read(f"a.fq{suffix}", pack(FASTQ.encode()))
        == SEQUENCES
    )
    assert read(f"a.warc.wet{suffix}", b"".join(map(pack, RECORDS))) == PAGES


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.rstrip(),
        lambda text: text + "\n\n",
        lambda text: text.replace("ACGT", "ACGT ") if text == FASTA else text,
        lambda text: f";A comment\n{text}",
    ],
)
def test_sequences_survive_an_editor(saved):
    assert read("a.fasta", saved(FASTA)) == read("a.fastq", saved(FASTQ)) == SEQUENCES


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.fa", "A sentence.", r"a\.fa is cut short, or is not FASTA(?s:.*)data.format=text"),
        ("a.fa", ">one\nAC>two\nGT", "joined without a line end"),
        ("a.fa", ">one\nAÇGT", "line 2: a sequence holds a character that is not ASCII"),
        ("a.fq", FASTQ[:-2], r"a\.fq is cut short"),
        ("a.fq.gz", COMPRESSORS[".gz"](FASTQ.encode())[:-9], "truncated or damaged"),
        ("a.wet", "A sentence.\n", "not a WET file"),
        ("a.wet", warc("response", b"HTTP/1.1 200 OK"), "web page with its headers"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_file_that_is_not_what_its_name_says_is_an_error(name, content, cause):
    with pytest.raises(BLTError, match=cause):
        read(name, content)


@given(st.integers(1, len(RECORDS[-1]) - 1), st.sampled_from(["", ".gz"]))
def test_a_cut_within_a_wet_record_is_an_error(cut, suffix):
    with pytest.raises(BLTError, match=r"a\.wet"):
        read(f"a.wet{suffix}", COMPRESSORS[suffix](b"".join(RECORDS)[:-cut]))
