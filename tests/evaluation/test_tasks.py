"""Task files as people write them, and scores that do not depend on the ranks."""

import json
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest

from blt import BLTError
from blt.evaluation.harness import HarnessModel
from blt.evaluation.tasks import TaskChoice, Tasks
from tests import commands, zoo
from tests.commands import FIXTURES, read_json

FAULTS = FIXTURES / "faults"


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "hf")


def run(task, shots=None, answer=lambda kind, request: (0.0, False)):
    """The scores of a model that answers so, and what it was asked."""
    asked = []

    def ask(_, kind, requests):
        asked.extend(requests)
        return [answer(kind, request) for request in requests]

    with mock.patch.object(HarnessModel, "_ask", ask):
        return Tasks([TaskChoice(str(task), shots)], False).run(zoo.lm("space"), None, None), asked


@pytest.mark.parametrize(
    "setting", ["", "fewshot_split: test", "training_split: test", "fewshot_config: {sampler: first_n}"]
)
def test_no_prompt_holds_its_own_answer(setting):
    file = Path(shutil.copytree(FAULTS / "yaml-fewshot-leak", "task")) / "quiz.yaml"
    file.write_text(f"{file.read_text()}{setting}\n")
    _, asked = run(file, 3)
    assert len(asked) == 8
    for prompt, _ in asked:
        assert (prompt.count("Which bin"), prompt.count(prompt.rpartition("\n")[2])) == (4, 1)
    with pytest.raises(BLTError, match="num_fewshot=4 needs more examples"):
        run(file, 4)


@pytest.mark.parametrize(
    "row",
    [
        lambda question, copy: {"context": question, "answer": "aA"[copy]},
        lambda question, copy: {"query": question, "choices": [["a", "b"], ["c", "a"]][copy], "gold": copy},
        lambda question, _: {"context_options": ["he", "she"], "continuation": question, "gold": 0},
    ],
)
def test_a_copy_of_the_item_is_no_example(row):
    Path("twice.jsonl").write_text("\n".join(json.dumps(row(f"Q{n // 2}?", n % 2)) for n in range(8)))
    _, asked = run("twice.jsonl", 6, lambda kind, _: "" if kind == "generate" else (0.0, False))
    for prompt, rest in asked:
        *examples, own = re.findall(r"Q\d", f"{prompt}{rest}")
        assert (len(examples), own in examples) == (6, False)
    assert len(asked) >= 8


@pytest.mark.parametrize("typed", ["question", "item.q"])
def test_a_mistyped_column_is_refused(typed):
    file = Path(shutil.copytree(FAULTS / "yaml-fewshot-leak", "task")) / "quiz.yaml"
    file.write_text(file.read_text().replace("{{q}}", typed))
    with pytest.raises(ValueError, match=f"'{typed}', which is no column. They are 'q', 'c', 'g'"):
        run(file)


def test_a_group_runs_with_its_members_settings():
    scores, asked = run(FAULTS / "yaml-task-group/suite.yaml")
    assert (scores["quiz"]["acc"], scores["quiz"]["items"]) == (0.5, 4)
    assert {prompt.count("Which bin") for prompt, _ in asked} == {3}


def test_contexts_are_scored_by_the_likelier():
    def liking(word):
        return lambda _, pair: (float(pair[0].endswith(word)), False)

    scores, asked = run(FAULTS / "task-file-forms/schema.jsonl", answer=liking("harbour"))
    assert asked[:2] == [
        (f"The harbour hid the gate, as the {word}", " was wide.") for word in ("harbour", "gate")
    ]
    assert (scores["schema"]["acc"], scores["schema"]["chance"]) == (1, 0.5)
    assert run(FAULTS / "task-file-forms/schema.jsonl", answer=liking("gate"))[0]["schema"]["acc"] == 0


def test_answers_are_scored_by_exact_match():
    replies = {"0": " 2", "1": "3 ", "2": " 44", "3": ""}
    scores, _ = run(
        FAULTS / "task-file-forms/answers.jsonl", answer=lambda _, request: replies[request[0][8]]
    )
    assert scores["answers"]["exact_match"] == 0.5


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("task: quiz\n", "", "needs `task: NAME`"),
        ("task: quiz", "group: all\ntask: [all]", "holds itself"),
        ("task: quiz", "task: [quiz", "line"),
        ("dataset_path: json", "", "needs dataset_path"),
        ("quiz.jsonl", "gone.jsonl", "gone.jsonl"),
        ("test_split: test", "test_split: dev", "'dev' that does not exist"),
        ("multiple_choice", "choose", "output_type"),
        ("{{q}}", "{{question}}", "'question' is undefined"),
        ("doc_to_choice: c", "", "needs doc_to_choice"),
        ("doc_to_target: g", "doc_to_target: q", "none of its 2 choices"),
        ("doc_to_target: g", "doc_to_target: 5", "choices"),
        ("doc_to_target", "doc_to_targett", "needs doc_to_target"),
        ("metric: acc", "metric: accuracy", "'accuracy' is not one of"),
        ("metric: acc", "acc", "needs `metric: NAME`"),
        ("metric: acc", "metric: bleu", "No metric of quiz applies"),
    ],
)
def test_a_mistake_in_a_yaml_task_is_named(old, new, message):
    file = Path(shutil.copytree(FAULTS / "yaml-fewshot-leak", "task")) / "quiz.yaml"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(BLTError, match=message):
        run(file)


HELPERS = """
import random

def shuffled(items):
    def shuffle(item):
        choices = random.sample(["a", "bbbbbbbb", "cccccccc"], 3)
        return {"c": choices, "g": choices.index("a")}
    return items.map(shuffle)

def distinct(item, results):
    return {"distinct": len(set(results[0])), "sum": sum("".join(results[0]).encode())}
"""
DATA = """dataset_path: json
dataset_kwargs: {data_files: {test: q.jsonl}, cache_dir: hf}
test_split: test
doc_to_text: q
"""
SHUFFLED = """task: shuffled
output_type: multiple_choice
process_docs: !function helpers.shuffled
doc_to_choice: c
doc_to_target: g
"""
SAMPLED = """task: sampled
output_type: generate_until
doc_to_target: q
repeats: 64
generation_kwargs: {do_sample: true, temperature: 1.0, until: [], max_gen_toks: 3}
filter_list: [{name: none, filter: [{function: take_first_k, k: 64}]}]
process_results: !function helpers.distinct
metric_list:
- {metric: distinct, aggregation: mean, higher_is_better: true}
- {metric: sum, aggregation: mean, higher_is_better: true}
"""


@pytest.mark.slow
def test_scores_are_the_same_on_any_number_of_ranks():
    zoo.lm("space").save("model")
    Path("q.jsonl").write_text("".join(json.dumps({"q": f"Question {n}"}) + "\n" for n in range(3)))
    for name, text in {"helpers.py": HELPERS, "a.yaml": SHUFFLED + DATA, "b.yaml": SAMPLED + DATA}.items():
        Path(name).write_text(text)
    results = []
    for ranks in (1, 3):
        command = ["eval", "checkpoint=model", "tasks=[a.yaml,b.yaml]", "device=cpu", "output=out.json"]
        assert commands.wait(commands.start(command, ranks)) == [0] * ranks
        shutil.rmtree("hf")
        results.append(read_json("out.json")["tasks"])
    assert results[0] == results[1]
    assert (results[0]["shuffled"]["acc"], results[0]["sampled"]["distinct"]) == (1, 64)
