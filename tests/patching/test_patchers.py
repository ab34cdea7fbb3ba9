import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from blt import BLTError
from blt.inference.scoring import split_into_patches
from blt.nn.kernels.fused import entropy_of
from blt.patching.entropy import EntropyConfig, EntropyPatcher
from blt.patching.entropy_model import EntropyTable, entropy_source
from blt.patching.fixed import SpaceConfig, SpacePatcher
from blt.patching.kinds import check_patcher
from blt.patching.subword import SubwordConfig, SubwordPatcher
from blt.patching.threshold import patch_size
from blt.patching.tokens import Tokenization, TokenizationConfig
from tests import zoo
from tests.commands import FIXTURES, TEXT, read_json


def patches(patcher, data):
    return split_into_patches(data, patcher, 1024, torch.device("cpu"))


def test_the_entropies_of_figure_4_give_its_patches():
    figure = read_json(FIXTURES / "figure4.json")
    batch = zoo.packed(figure["text"].encode()).with_entropies(torch.tensor(figure["entropies"]))
    ends = EntropyPatcher(EntropyConfig(threshold=figure["threshold_nats"]), EntropyTable())(batch)
    cuts = [*ends.nonzero()[:, 0].tolist(), None]
    assert [figure["text"][start:stop] for start, stop in itertools.pairwise(cuts)] == figure["patches"]


RULES = {
    "global": lambda h, previous, total: h > 1.5,
    "monotonic": lambda h, previous, total: h - previous > 1.5,
    "combined": lambda h, previous, total: h > 1.5 and h - previous > 0.5,
    "accumulated": lambda h, previous, total: total >= 1.5,
}


@pytest.mark.parametrize("rule", RULES)
@given(
    st.lists(st.lists(st.integers(0, 16).map(lambda x: x / 4), min_size=1), min_size=1, max_size=3),
    st.none() | st.integers(1, 5),
)
def test_each_rule_equals_its_definition(rule, rows, max_length):
    expected = []
    for row in rows:
        total, length = 0, 0
        for index, entropy in enumerate(row):
            total, length = total + entropy, length + 1
            expected.append(index == 0 or length == max_length or RULES[rule](entropy, row[index - 1], total))
            total, length = (0, 0) if expected[-1] else (total, length)
    config = EntropyConfig(rule=rule, threshold=1.5, min_rise=0.5, max_length=max_length)
    batch = zoo.packed(*(b"a" * (len(row) - 1) for row in rows)).with_entropies(
        torch.tensor([h for row in rows for h in row])
    )
    assert EntropyPatcher(config, EntropyTable())(batch).tolist() == expected


def test_rules_without_a_model():
    assert patches(zoo.patcher("strided"), b"abcdefghij") == [b"abcd", b"efgh", b"ij"]
    assert patches(zoo.patcher("byte"), b"abc") == [b"a", b"b", b"c"]
    assert patches(SpacePatcher(SpaceConfig()), "Hi,  né 2x.".encode()) == [
        b"Hi,",
        b"  n\xc3",
        b"\xa9 ",
        b"2x.",
    ]


def test_a_newline_resets_the_entropy_model():
    def after_newline(name, text):
        return zoo.patcher(name).entropies(zoo.packed(text))[-4:]

    torch.testing.assert_close(
        after_newline("newline_reset", b"one\nabc"), after_newline("newline_reset", b"seven\nabc")
    )
    assert not torch.allclose(after_newline("global", b"one\nabc"), after_newline("global", b"seven\nabc"))


def test_the_lookup_table_equals_the_cnn():
    model, batch = zoo.lm("byte_cnn").model, zoo.packed(zoo.PROSE, b"", bytes(range(256)))
    table = EntropyPatcher(EntropyConfig(), entropy_source(model))
    torch.testing.assert_close(table.entropies(batch), entropy_of(model(batch).detach()))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("wanted", "max_length"), [(3, None), (4.5, 8), (8, None)])
def test_calibration_lands_within_two_percent(rule, wanted, max_length):
    config, sample = (
        EntropyConfig(rule=rule, patch_size=wanted, max_length=max_length),
        zoo.packed(TEXT[:4000]),
    )
    patcher = EntropyPatcher(config, zoo.patcher("global").source)
    patcher.fit(sample)
    assert patch_size(patcher, sample) == pytest.approx(wanted, rel=0.02)


def test_an_unreachable_patch_size_is_refused():
    with pytest.raises(BLTError, match="cannot exceed max_length"):
        EntropyConfig(patch_size=9, max_length=8)
    patcher = EntropyPatcher(EntropyConfig(patch_size=50), zoo.patcher("global").source)
    with pytest.raises(BLTError, match=r"nearest size is 10\.00"):
        patcher.fit(zoo.packed(*[b"123456789"] * 9))


def test_a_subword_patch_ends_once_it_cannot_grow():
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1, "c": 2, "ab": 3, "abc": 4}, [("a", "b"), ("ab", "c")]))
    patcher = SubwordPatcher(SubwordConfig(), tokenizer)
    assert patcher.tokens(b"abcababc") == [b"abc", b"ab", b"abc"]
    assert patches(patcher, b"abcababc") == [b"abc", b"aba", b"b", b"c"]


def lower_casing_wordpiece():
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    tokenizer.train_from_iterator(
        [zoo.PROSE.decode()], trainers.WordPieceTrainer(special_tokens=["[UNK]"], show_progress=False)
    )
    return tokenizer


@pytest.mark.parametrize("algorithm", ["bpe", "wordpiece", "unigram", "lossy"])
def test_any_tokenizer_gives_causal_patches_and_loses_no_byte(algorithm):
    tokenizer = lower_casing_wordpiece() if algorithm == "lossy" else zoo.tokenizer(algorithm)
    patcher, data = SubwordPatcher(SubwordConfig(), tokenizer), zoo.PROSE + b"\xff\0 \xe5"
    check_patcher(patcher, zoo.packed(data))
    for pieces in (patcher.tokens(data), patches(patcher, data)):
        assert b"".join(pieces) == data
        assert len(pieces) < 0.8 * len(data)
    tokens = Tokenization(TokenizationConfig(tokenizer=algorithm, vocab_size=400), tokenizer)
    assert b"".join(tokens.spellings[each] for each in tokens.encode(data)) == data
    if algorithm == "lossy":
        with pytest.raises(BLTError, match="loses or changes bytes"):
            tokens.check_lossless([zoo.PROSE.decode()])
    else:
        assert tokens.check_lossless([zoo.PROSE.decode()]) == 0


@pytest.mark.parametrize("name", zoo.PATCHERS)
def test_the_patchers_under_test_make_patches_of_several_sizes(name):
    assert len(set(map(len, zoo.lm(name).patches(zoo.PROSE[:47])))) > (name != "byte")


@pytest.mark.parametrize("name", ["strided", "byte", "space", "subword", "custom"])
def test_patchers_that_read_only_bytes_pass_the_check_for_custom_ones(name):
    patcher = zoo.patcher(name)
    check_patcher(patcher, batch := zoo.packed(zoo.PROSE[:60], b"", zoo.PROSE[60:90]))
    assert name == "byte" or 3 < patcher(batch).sum() < len(batch)


class AcrossSegments(zoo.Patcher):
    def cut(self, batch):
        return torch.arange(len(batch)) % 7 == 0


class Forgetful(zoo.EveryThirdVowel):
    forgets_finished_patches = True

    def cut(self, batch):
        return (batch.segments.positions % 7 == 0) | (batch.segments.positions % 5 == 0)


@pytest.mark.parametrize(
    ("patcher", "cause"),
    [
        (zoo.BeforeSpaces, "looks ahead"),
        (AcrossSegments, "other segments"),
        (Forgetful, "forgets_finished_patches"),
    ],
)
def test_a_patcher_that_breaks_the_rules_is_refused(patcher, cause):
    with pytest.raises(BLTError, match=cause):
        check_patcher(patcher(), zoo.packed(zoo.PROSE[:50], zoo.PROSE[:50]))


def test_a_threshold_must_be_a_number():
    with pytest.raises(BLTError, match="finite"):
        replace(zoo.patcher("global").config, threshold=float("nan"))


def test_space_patches_are_capped_to_come_nearest_to_a_size():
    sample = zoo.packed(b"extraordinarily long " * 50)
    patcher = SpacePatcher(SpaceConfig(patch_size=5.2))
    patcher.fit(sample)
    assert patcher.config.max_length == 6
    assert len(sample) / patcher(sample).sum().item() == pytest.approx(21 / 4, rel=0.01)
