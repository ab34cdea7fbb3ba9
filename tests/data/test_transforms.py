import random
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import blt
from blt.batch import BOS, BYTE_OFFSET, EOS, Segment
from blt.data.transforms import STRATEGIES, FillInTheMiddle, Noise, ReverseComplement, transformed
from blt.training.corpora import build_corpora, mixture_of
from tests import commands
from tests.commands import logged, refusal, stages, stop_at, train, training, weights

SPACE = ("stage=blt", "patcher=space")


class Reversed(blt.Transform):
    def __call__(self, document, rng):
        return blt.Document(document.data[::-1])


class Broken(blt.Transform):
    def __call__(self, document, rng):
        return document.data


def text_of(segment):
    return bytes(int(each) - BYTE_OFFSET for each in segment.ids if each >= BYTE_OFFSET)


def mixture(corpus, *overrides):
    config = stages("experiment=smoke", *SPACE, f"data.path={corpus}", *overrides)[-1]
    return mixture_of(config, build_corpora(config))


@given(
    st.lists(st.binary(min_size=2, max_size=20), min_size=1, max_size=3),
    st.sampled_from([*STRATEGIES]),
    st.integers(0, 9),
)
def test_a_noised_row_keeps_its_documents_and_fits_the_context(texts, strategy, spare):
    row = [Segment.of(texts[0], start=1), *map(Segment.of, texts[1:])]
    context = sum(map(len, row)) + spare
    noised = transformed(row, [Noise(1, [strategy])], random.Random(0), context)
    assert sum(map(len, noised)) <= context
    assert [each.ids[0] == BOS for each in noised] == [False, *[True] * len(texts[1:])]
    assert all(len(each) and EOS not in each.ids[:-1] for each in noised)


def test_of_a_pair_only_the_prompt_is_noised_and_only_if_it_fits():
    pair, upper, wide = (
        Segment.of(b"ask reply", scored_from=3),
        Noise(1, ["upper_case"]),
        Noise(1, ["antspeak"]),
    )
    found = [
        transformed([pair], [noise], random.Random(0), size)[0]
        for noise, size in ((upper, 10), (wide, 12), (wide, 11))
    ]
    assert [(text_of(each), each.unscored) for each in found] == [
        (b"ASK reply", 3),
        (b"A S K reply", 5),
        (b"ask reply", 3),
    ]
    chat = Segment.of(b"\xffuser ask reply", scored_from=9)
    assert transformed([chat], [upper], random.Random(0), 99) == [chat]


def test_the_share_of_noised_rows_is_as_asked_and_each_epoch_has_others(corpus):
    plain, noised = (
        mixture(corpus),
        mixture(corpus, "data.transforms=[{name:noise,share:0.5,strategies:[upper_case]}]"),
    )
    (clean,), (grid,) = plain.grids, noised.grids
    assert grid.store.digest == clean.store.digest
    assert len([*Path(".cache").rglob("train.bytes")]) == 1

    def changed(epoch):
        return {
            row
            for row in range(400)
            if text_of(grid.segments(row, epoch)[0]) != text_of(clean.segments(row)[0])
        }

    assert len(changed(0)) == pytest.approx(200, abs=35)
    assert len(changed(0) & changed(1)) == pytest.approx(100, abs=35)
    assert changed(0) == changed(0)


def test_a_users_transform_needs_only_a_target_and_may_be_for_one_source(corpus):
    keys = [f"data.sources.{name}.path={corpus}" for name in "ab"]
    keys += ["data.path=null", f"data.sources.b.transforms=[{{_target_:{__name__}.Reversed}}]"]
    config = stages("experiment=smoke", *SPACE, *keys)[-1]
    plain, turned = mixture_of(config, build_corpora(config)).grids
    assert text_of(turned.segments(3)[0]) == text_of(plain.segments(3)[0])[::-1]


@pytest.mark.slow
def test_a_noised_run_with_entropy_patches_resumes_exactly_and_validates_on_clean_text(
    corpus, trained, monkeypatch
):
    keys = ("stage=blt", f"entropy_model={trained}", "data.transforms=noise", "trainer.log_every=1")
    train(corpus, *keys, "run_dir=unbroken")
    train(corpus, *keys, "data.transforms=[]", "run_dir=clean")
    stop_at(2, monkeypatch)
    with pytest.raises(SystemExit):
        train(corpus, *keys)
    train(corpus, *keys)
    assert weights("run") == weights("unbroken") != weights("clean")
    commands.blt("eval", "checkpoint=run", "max_bytes=2048", "output=eval.json")
    assert commands.read_json("eval.json")["bpb"] == pytest.approx(
        logged("run", "final_valid_bpb")[4], abs=1e-5
    )
    commands.blt("train", "continue_from=run", "run_dir=longer", "trainer.max_steps=5")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[nois]", "a transform is noise"),
        ("[{name:noise,share:2}]", "share must be 0 to 1"),
        ("[{name:noise,strategies:[typo]}]", "some of antspeak"),
        ("[{name:noise,rate:1}]", "does not take these options"),
        (f"[{{_target_:{__name__}.Broken}}]", "must return a blt.Document"),
    ],
)
def test_a_mistake_is_refused(corpus, capsys, value, message):
    assert message in refusal(capsys, *training(corpus, *SPACE, f"data.transforms={value}"))


@given(
    st.lists(st.text("aé字\n", min_size=1, max_size=12), min_size=1, max_size=4),
    st.integers(0, 12),
    st.integers(0, 99),
)
def test_filling_in_loses_text_only_at_the_end_of_a_full_row(texts, spare, seed):
    row = [Segment.of(each.encode()) for each in texts]
    context = sum(map(len, row)) + spare
    changed = transformed(row, [FillInTheMiddle(1)], random.Random(seed), context)
    assert sum(map(len, changed)) <= context
    found = []
    for segment in changed:
        suffix, mark, start = text_of(segment).removeprefix(b"\xfd").rpartition(b"\xfe")
        assert not mark or (segment.ids[0], segment.ids[-1]) == (BOS, EOS)
        found.append(start + suffix)
    assert found[:-1] == [each.encode() for each in texts[: len(found) - 1]]
    assert texts[len(found) - 1].encode().startswith(found[-1])
    assert spare < 2 * len(texts) or found == [each.encode() for each in texts]


@pytest.mark.slow
def test_a_model_learns_to_stop_where_its_suffix_begins():
    Path("a.txt").write_text("abcdefgh\n" * 3000)
    Path("b.txt").write_text("abcdefg\n")
    keys = ("data.valid_path=b.txt", "data.documents=line", "data.score_copies=true", "trainer.max_steps=300")
    train("a.txt", "stage=baseline", "model=byte_micro", "data.transforms=[fill_in_the_middle]", *keys)
    lm = blt.load("run")
    assert [lm.generate("ab", suffix=each, temperature=0) for each in ("gh\n", "efgh\n")] == ["cdef", "cd"]
    context = lm.model.config.context
    assert lm.complete("a" * (context - 9), suffix="h\n", allow_eos=False).new_bytes == 5
    with pytest.raises(blt.BLTError, match="context holds"):
        lm.generate("a" * context, suffix="h")


@given(st.text("ACGTNRYKMBDHVSWacgtn", max_size=30))
def test_the_other_strand_of_the_other_strand_is_the_first(bases):
    other = partial(ReverseComplement(1), rng=random.Random(0))
    assert other(other(blt.Document(bases.encode()))).data == bases.encode()
    assert [other(blt.Document(each)).data for each in (b"AACgtRB\n", b"AUG")] == [b"VYacGTT\n", b"CAU"]
    with pytest.raises(blt.BLTError, match="for DNA"):
        other(blt.Document(commands.TEXT[:200]))
