"""Classifiers and taggers, from a file to their answers."""

import csv
import json
import random
import re
from collections import Counter
from functools import partial
from itertools import cycle
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import blt
from blt.data.labels import words_of
from blt.evaluation.labels import label_metrics
from blt.training.corpora import build_corpora, mixture_of, with_labels_known
from tests import commands, llamas, zoo
from tests.commands import (
    logged,
    read_json,
    refusal,
    stages,
    start,
    stop_at,
    take_back,
    train,
    training,
    wait,
    weights,
)
from tests.test_conversion import SMALL

FRESH = (
    "stage=blt",
    "patcher=space",
    "trainer.max_steps=40",
    "trainer.valid_every=20",
    "model.task_head.ngram_rows=997",
)
ANIMALS = {"cat": "1", "dog": "2", "字": "[bold]|x"}


def word(rng):
    return "".join(rng.choices("bfhjklmn", k=rng.randint(2, 5)))


def texts(count=300):
    """Sorted by label."""
    rng = random.Random(0)
    return [
        {"text": f"{word(rng)} {key} {word(rng)}{word(rng)}", "label": label}
        for key, label in ANIMALS.items()
        for _ in range(count // 3)
    ]


def sentences():
    """Only the next word tells a word's tag."""
    rng = random.Random(0)
    rows = [[rng.choice([word(rng), "zoo"]) for _ in range(6)] for _ in range(300)]
    return [
        {"tokens": each, "tags": ["BEFORE" if later == "zoo" else "O" for later in [*each[1:], ""]]}
        for each in rows
    ]


def strands():
    """A base is tagged if an A comes two later."""
    rng = random.Random(0)
    rows = ["".join(rng.choices("ACGT", k=30)) for _ in range(200)]
    return [
        {"sequence": each, "tags": "".join("y" if later == "A" else "n" for later in each[2:] + "..")}
        for each in rows
    ]


def written(rows, name="data.jsonl"):
    Path(name).write_text("".join(json.dumps(each) + "\n" for each in rows))
    return Path(name).absolute()


def trained_on(tmp_path_factory, rows, objective):
    folder = tmp_path_factory.mktemp(objective)
    train(
        written(rows, folder / "data.jsonl"),
        f"objective={objective}",
        *FRESH,
        f"run_dir={folder / 'run'}",
        f"cache_dir={folder / 'cache'}",
        "data.valid_fraction=0.15",
    )
    return folder / "run"


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return trained_on(tmp_path_factory, texts(), "classify")


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    return trained_on(tmp_path_factory, sentences(), "tag")


def test_a_classifier_learns_and_answers(classifier):
    lm, asked = blt.load(classifier), ["mm cat bb", "hk dog jj", b"bf \xe5\xad\x97 f", "", "\0" * 100]
    assert read_json(classifier / "metrics.json")["valid_accuracy"] == 1
    assert lm.predict(asked)[:3] == [*ANIMALS.values()]
    assert (lm.predict(asked[0]), lm.predict([])) == ("1", [])
    for text, label, chances in zip(
        asked, lm.predict(asked), lm.predict(asked, probabilities=True), strict=True
    ):
        assert next(iter(chances)) == label
        assert sum(chances.values()) == pytest.approx(1)
        assert chances == pytest.approx(lm.predict(text, probabilities=True), abs=1e-5)
    lm.save("saved")
    for name in ("saved", classifier / "best", classifier / "checkpoints/step_40.ckpt"):
        assert blt.load(name).predict(asked) == lm.predict(asked)
    assert read_json(classifier / "best/config.json")["best"]["valid_accuracy"] == max(
        logged(classifier, "valid_accuracy").values()
    )
    assert r"1, 2, \[bold\]\|x" in (classifier / "model/README.md").read_text()


def test_a_text_past_the_context_is_refused_with_a_remedy_that_works(classifier):
    text = "bb dog " * 100
    with pytest.raises(blt.BLTError, match=r"700 bytes.*context=702"):
        blt.load(classifier).predict([text])
    assert blt.load(classifier, context=702).predict([text]) == ["2"]
    with pytest.raises(blt.BLTError, match="objective=classify"):
        zoo.lm("global").predict(["a"])


def test_a_tagger_reads_what_follows(tagger):
    lm = blt.load(tagger)
    assert read_json(tagger / "metrics.json")["valid_accuracy"] > 0.98
    # Nor does it read on into the next text.
    assert lm.predict([["bk", "zoo", "fm"], ["zoo"], []]) == [["BEFORE", "O", "O"], ["O"], []]
    assert lm.predict(["bk zoo", ""]) == [["BEFORE"] * 3 + ["O"] * 3, []]


@pytest.mark.slow
def test_a_tagger_of_bytes(tmp_path_factory):
    lm = blt.load(trained_on(tmp_path_factory, strands(), "tag"))
    assert ["".join(each) for each in lm.predict(["CGATTACG", ""])] == ["ynnynnnn", ""]
    by_byte, by_word = lm.predict(["CG A", ["CG", "A"]], probabilities=True)
    assert [each["y"] for each in by_word] == pytest.approx(
        [(by_byte[0]["y"] + by_byte[1]["y"]) / 2, by_byte[3]["y"]], abs=1e-5
    )


def test_evaluation_counts_an_unknown_label_as_an_error(classifier, capsys):
    rows = [*texts()[::30], {"text": "bb cat bb", "label": 2}, {"text": "bb cat hh", "label": "new"}]
    commands.blt(
        "eval",
        f"checkpoint={classifier}",
        f"data.path={written(rows)}",
        "output=result.json",
        "noise=[upper_case]",
    )
    result, printed = read_json("result.json"), capsys.readouterr()
    assert result["accuracy"] == pytest.approx(10 / 12)
    assert result["sets"]["data.jsonl"]["confusion"] == {
        "1": {"1": 4},
        "2": {"1": 1, "2": 3},
        "[bold]|x": {"[bold]|x": 3},
        "new": {"1": 1},
    }
    assert result["noised_sets"]["upper_case"]["data.jsonl"]["labels"] == 12
    assert "'new'" in printed.err
    assert printed.out.count("[bold]|x") == 2
    other = written([{"text": "a", "label": "yes"}], "other.jsonl")
    assert "none of the labels" in refusal(capsys, "eval", f"checkpoint={classifier}", f"data.path={other}")
    long = written([{"text": "a" * 999, "label": 1}], "long.jsonl")
    assert "long_texts" in refusal(capsys, "eval", f"checkpoint={classifier}", f"data.path={long}")


def test_evaluation_repeats_the_runs_score(tagger):
    commands.blt("eval", f"checkpoint={tagger}", "output=result.json", "noise=[antspeak]")
    result, own = read_json("result.json"), read_json(tagger / "metrics.json")
    assert [result[key] for key in ("accuracy", "macro_f1", "mcc")] == [
        own[f"valid_{key}"] for key in ("accuracy", "macro_f1", "mcc")
    ]
    assert [each["labels"] for each in result["noised_sets"]["antspeak"].values()] == [result["labels"]]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abd")), min_size=1, max_size=30))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_metrics_are_those_of_scikit_learn(pairs):
    from sklearn import metrics  # Here, since `make gpu` imports this file without it.

    true, predicted = zip(*pairs, strict=True)
    found = label_metrics(Counter(pairs))
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(true, predicted))
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(true, predicted, average="macro"))
    if len({*true}) > 1 < len({*predicted}):  # Otherwise it is undefined.
        assert found["mcc"] == pytest.approx(metrics.matthews_corrcoef(true, predicted), abs=1e-6)


def test_the_command_labels_every_record(classifier, tagger, capsys):
    def lines(run, *keys):
        capsys.readouterr()
        commands.blt("predict", f"checkpoint={run}", *keys)
        return [json.loads(each) for each in capsys.readouterr().out.splitlines()]

    Path("new.csv").write_text('id,text\n1,"bb cat, bb"\n2,\n3,hh dog\n')
    Path("new.txt").write_bytes(b"\xef\xbb\xbfbb cat\r\n\r\nhh dog\r\n")
    assert [each["text"] for each in lines(classifier, "data.path=new.csv")] == ["bb cat, bb", "", "hh dog"]
    first, _, third = lines(classifier, "data.path=new.txt")
    assert (first, third) == (
        {"line": 1, "text": "bb cat", "label": "1"},
        {"line": 3, "text": "hh dog", "label": "2"},
    )
    long = f"data.path={written([{'review': 'bb dog ' * size, 'label': None} for size in (99, 1)], 'long.jsonl')}"
    assert "long.jsonl:1 has 693 bytes" in refusal(capsys, "predict", f"checkpoint={classifier}", long)
    assert [each["label"] for each in lines(classifier, long, "data.long_texts=cut")] == ["2", "2"]
    assert [each["line"] for each in lines(classifier, long, "data.long_texts=skip")] == [2]
    (line,) = lines(classifier, "text=bb dog, [x]", "probabilities=true")
    assert line["probabilities"][line["label"]] > 0.5
    expected = [{"line": 1, "words": ["bk", "zoo"], "tags": ["BEFORE", "O"]}]
    assert (
        lines(tagger, "text=bk zoo")
        == lines(tagger, f"data.path={written([{'tokens': ['bk', 'zoo']}])}")
        == expected
    )
    assert "exists already" in refusal(capsys, "predict", f"checkpoint={tagger}", "text=a", "output=new.csv")


def test_a_report_and_an_exports_card_are_about_the_labels(classifier, monkeypatch, capsys):
    commands.blt("report", f"runs=[{classifier}]", "output=report")
    assert "| 1.000 | 1.000 | 1.000 |" in Path("report/report.md").read_text()
    commands.blt("export", f"checkpoint={classifier}", "output=out")
    card = Path("out/README.md").read_text()
    assert "| Held-out accuracy | 1.000 |" in card
    assert "bits per byte" not in card
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("modules").absolute()))
    monkeypatch.chdir("out")
    capsys.readouterr()
    exec("".join(re.findall("```python\n(.*?)```", card, re.DOTALL)), {})
    assert capsys.readouterr().out == f"{blt.load(classifier).predict(['Some text'])}\n" * 2


def corpus_of(file, *keys):
    config = stages("experiment=smoke", *FRESH, f"data.path={file}", *keys)[-1]
    builder = blt.data.build.StoreBuilder(config.cache_dir, config.model.context)
    return [
        [*zip(words_of(each), (label.name for label in each.labels), strict=True)]
        for each in builder.whole(config.data).documents()
    ]


def test_labels_read_alike_from_every_format():
    rows = [{"question": "a, b", "label": 1}, {"question": "é", "label": 2.0}]
    Path("a.csv").write_text('\ufeffLabel,question\r\n1,"a, b"\r\n 2 ,é\r\n')
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    for file in ("a.csv", "a.parquet", written(rows)):
        assert corpus_of(file, "objective=classify") == [[(b"a, b", "1")], [("é".encode(), "2")]]
    row = {"text": "New York", "tokens": ["New York", "", "é"], "tags": [1, 2, 1]}
    with Path("b.csv").open("w") as stream:
        csv.writer(stream).writerows([row, [row["text"], json.dumps(row["tokens"]), json.dumps(row["tags"])]])
    pq.write_table(pa.Table.from_pylist([row]), "b.parquet")
    for file in ("b.csv", "b.parquet", written([row], "b.jsonl")):
        assert corpus_of(file, "objective=tag") == [[(b"New York", "1"), (b"", "2"), ("é".encode(), "1")]]
    long = written([{"tokens": ["abc"] * 200, "tags": ["x"] * 200}], "c.jsonl")
    assert corpus_of(long, "objective=tag", "data.long_texts=cut", "model.context=10") == [
        [(b"abc", "x")] * 2
    ]


@pytest.mark.parametrize(
    ("objective", "row", "cause"),
    [
        ("classify", {"text": "a"}, "'label' is missing"),
        ("classify", {"text": "a", "label": None}, "line 301: the label is missing"),
        ("classify", {"text": "a", "label": float("nan")}, "label is missing"),
        ("classify", {"text": "a", "label": ["x"]}, "objective=tag"),
        ("classify", {"text": "a" * 999, "label": 1}, "long_texts"),
        ("tag", {"tokens": ["a", "b"], "tags": ["O"]}, "2 words and 1 tags"),
        ("tag", {"tokens": ["a"], "tags": [None]}, "label is missing"),
        ("tag", {"tokens": "é", "tags": "O"}, "2 bytes and 1 tags"),
        ("tag", {"tokens": "a", "tags": "O"}, "earlier ones for each word"),
        ("tag", {"tokens": "['a']", "tags": "['O']"}, "double quotes"),
    ],
)
def test_a_bad_record_is_named(objective, row, cause):
    with pytest.raises(blt.BLTError, match=cause):
        corpus_of(
            written([*(texts() if objective == "classify" else sentences()), row]), f"objective={objective}"
        )


@pytest.mark.slow
def test_what_cannot_be_trained_is_refused(capsys, classifier):
    file = written(texts())
    assert "needs objective=" in refusal(capsys, *training(file, *FRESH, "data.label_column=label"))
    assert "2 to 4,096" in refusal(
        capsys, *training(written(texts()[:100], "one.jsonl"), *FRESH, "objective=classify")
    )
    other = written([each | {"label": each["label"] + "!"} for each in texts()], "other.jsonl")
    assert "other labels" in refusal(
        capsys, "train", f"continue_from={classifier}", f"data.path={other}", "trainer.max_steps=44"
    )


@pytest.mark.parametrize("transforms", ["[]", "[noise]"])
def test_an_epoch_has_each_text_once_and_a_row_has_all_labels(transforms):
    config = stages(
        "experiment=smoke",
        *FRESH,
        "objective=classify",
        f"data.path={written(texts())}",
        "model.context=512",
        f"data.transforms={transforms}",
    )[-1]
    mixture = mixture_of(config, corpora := build_corpora(config))
    rows = [mixture.batch(range(row, row + 1)) for row in range(mixture.grids[0].rows)]
    assert Counter(name for row in rows for name in row.labels.names) == Counter(
        each.labels[0].name for each in corpora["data"].train.documents()
    )
    assert all(len({*row.labels.names}) == 3 for row in rows if len(row) > 400)
    assert all(len(row) <= 512 and (row.targets[row.labels.stops] == blt.batch.EOS).all() for row in rows)
    assert len({each.labels[0].name for each in corpora["data"].train.sample(500, piece=2048)}) == 3


def test_labels_that_differ_in_spelling_alone_are_refused():
    rows = [each | {"label": label} for each, label in zip(texts(), cycle(["yes", "Yes.", "no"]))]

    def names(*keys):
        config = stages(
            "experiment=smoke", *FRESH, "objective=classify", f"data.path={written(rows)}", *keys
        )[-1]
        return with_labels_known(config, build_corpora(config)).model.task_head.options["names"]

    with pytest.raises(blt.BLTError, match=r"'Yes\.', 'yes' would count as different.*data\.strict=false"):
        names()
    assert names("data.strict=false") == ["Yes.", "no", "yes"]


def test_a_damaged_store_of_labels_is_mended():
    expected = corpus_of(file := written(sentences()), "objective=tag")
    (stored,) = Path(".cache").rglob("train.labels")
    stored.write_bytes(bytes(48) + stored.read_bytes()[48:])
    blt.data.store.mapped.cache_clear()
    assert corpus_of(file, "objective=tag") == expected


@pytest.mark.slow
def test_a_head_is_kept_for_its_own_labels_only(classifier, corpus, caplog):
    keys = (
        f"init_from={classifier}",
        "objective=classify",
        "trainer.max_steps=1",
        "optimizer.task_head_lr=1e-9",
    )
    train(written(texts()[:200]), *keys, "run_dir=fewer")
    assert blt.load("fewer").predict("bf 字 f") == "[bold]|x"
    renamed = written([each | {"label": each["label"] + "!"} for each in texts()], "other.jsonl")
    train(renamed, *keys, "run_dir=other")
    assert not torch.allclose(
        *(blt.load(each).model.task_head.out.weight for each in ("other", classifier)), atol=0.01
    )
    train(corpus, f"init_from={classifier}", "run_dir=plain")
    assert blt.load("plain").model.task_head is None


@pytest.mark.parametrize(
    "name",
    [
        "token_lm",
        "global",
        "hnet",
        "converted",
        "hnet_two_stages",
        "byte_lm",
        "byte_cnn",
        "megabyte",
        "llama",
    ],
)
@pytest.mark.slow
def test_any_pretrained_model_learns_with_lora_and_through_its_states_alone(name):
    if name in ("llama", "converted"):
        llamas.saved("mistral", "llama")
        commands.blt("convert", "checkpoint=llama", "output=converted", *SMALL)
    else:
        zoo.lm(name).save(name)
    keys = (
        "optimizer.lora_rank=4",
        "optimizer.lr=0.02",
        "optimizer.task_head_lr=0.03",
        "model.task_head.ngram_rows=0",
        "model.context=128",
    )
    train(
        written(texts()),
        f"init_from={name}",
        "objective=classify",
        "trainer.max_steps=70",
        "trainer.batch_bytes=512",
        "data.valid_fraction=0.2",
        *keys,
    )
    run = blt.formats.paths.last_stage(Path("run"))
    assert read_json(run / "metrics.json")["valid_accuracy"] > 0.8
    commands.blt("eval", "checkpoint=run", "output=result.json")
    assert read_json("result.json")["accuracy"] == read_json(run / "metrics.json")["valid_accuracy"]


BOTH = [("classify", texts), ("tag", sentences)]
SHORT = (
    *FRESH,
    "trainer.max_steps=6",
    "trainer.checkpoint_every=3",
    "trainer.log_every=1",
    "model.context=128",
    "trainer.batch_bytes=640",
    "data.transforms=[noise]",
)


@pytest.mark.parametrize(("objective", "rows"), BOTH)
@pytest.mark.slow
def test_a_resume_is_exact(objective, rows):
    train(file := written(rows()), f"objective={objective}", *SHORT)
    whole = weights("run")
    take_back("run", 3)
    train(file, f"objective={objective}", *SHORT)
    assert weights("run") == whole


@pytest.mark.slow
def test_both_stages_train_on_labelled_text():
    train(written(texts()), "objective=classify", "trainer.max_steps=40", "data.valid_fraction=0.15")
    assert read_json("run/blt/metrics.json")["valid_accuracy"] == 1
    assert blt.load("run/entropy_lm").model.task_head is None


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize(("objective", "rows"), BOTH)
def test_two_ranks_equal_one_and_resume_exactly(objective, rows, strategy):
    keys = (written(rows()), f"objective={objective}", *SHORT)
    train(*keys, "run_dir=alone")
    # Five rows over two ranks and three passes leave a rank with none.
    arguments = training(*keys, f"trainer={strategy}", "trainer.micro_batch_bytes=128")
    assert wait(start(arguments, 2, before=partial(stop_at, 3))) == [143, 143]
    assert wait(start(arguments, 2)) == wait(start([*arguments, "run_dir=unbroken"], 2)) == [0, 0]
    assert weights("run") == weights("unbroken")
    for column in ("loss", "grad_norm", "valid_accuracy", "valid_mcc"):
        assert logged("run", column) == pytest.approx(logged("alone", column), rel=1e-4)
    ours, alone = (load_file(f"{each}/model/model.safetensors") for each in ("run", "alone"))
    torch.testing.assert_close(ours, alone, atol=2e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("objective", "rows"), BOTH)
def test_on_a_gpu(objective, rows):
    train(
        written(rows()),
        f"objective={objective}",
        *FRESH,
        "trainer.accelerator=cuda",
        "data.valid_fraction=0.15",
    )
    assert read_json("run/metrics.json")["valid_accuracy"] > 0.95
    assert blt.load("run", device="cuda").predict(["bk zoo cat"]) == blt.load("run").predict(["bk zoo cat"])


class Length(blt.TaskHead):
    def __init__(self, width, weight):
        super().__init__()
        self.out, self.weight = torch.nn.Linear(width, 1), weight

    def forward(self, output, batch):
        errors = self.out(output.states["bytes"])[:, 0] - batch.segments.positions / 100
        return {"length": blt.Term(errors.square().sum(), weight=self.weight)}


def test_a_head_of_ones_own_joins_any_model(corpus):
    train(
        corpus,
        "stage=baseline",
        "model=byte_micro",
        "model.task_head._target_=tests.test_labels.Length",
        "model.task_head.weight=0.5",
    )
    assert logged("run", "loss/length")
    with pytest.raises(blt.BLTError, match="trust_code"):
        blt.load("run")
    assert blt.load("run", trust_code=True).model.task_head.weight == 0.5
