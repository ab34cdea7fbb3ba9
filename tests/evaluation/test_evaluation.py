import json
import math
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import lm_eval.tasks
import pytest
import torch
from lm_eval.api.registry import get_model

from blt import BLTError
from blt.data.transforms import STRATEGIES
from blt.documents import Document
from blt.evaluation.bits_per_byte import Score, score, warn_of_drift
from blt.evaluation.harness import HarnessModel, _generation_options
from blt.evaluation.noise import Noise
from blt.evaluation.task_files import TEMPLATES, read_task_files
from tests import commands, zoo
from tests.commands import read_json, refusal

DOCUMENTS = [Document(data) for data in (zoo.PROSE, b"a", zoo.PROSE[:48], zoo.PROSE[:49], b"\0\xff")]


@pytest.mark.parametrize("name", ["global", "token_lm"])
@pytest.mark.parametrize("batch_bytes", [1, 100, 10_000])
def test_each_byte_is_scored_once_at_any_batch_size(name, batch_bytes):
    lm = zoo.lm(name)
    result = score(lm, DOCUMENTS, batch_bytes)
    assert (result.bytes, result.documents) == (sum(len(each.data) for each in DOCUMENTS), 5)
    assert result.nats == pytest.approx(-sum(lm.log_probs(each.data).sum().item() for each in DOCUMENTS))
    assert result.patches == sum(len(lm.patches(each.data)) for each in DOCUMENTS)


def test_a_drift_in_patch_size_is_pointed_out(caplog):
    warn_of_drift("near", Score(bytes=48, patches=10), 4.5)
    assert not caplog.text
    warn_of_drift("far", Score(bytes=90, patches=10), 4.5)
    assert "9.00 bytes, against 4.50" in caplog.text


@pytest.fixture
def uniform():
    lm = deepcopy(zoo.lm("space"))
    torch.nn.init.zeros_(lm.model.decoder.head.weight)
    lm.save("uniform")
    return lm


def requests(*arguments):
    return [SimpleNamespace(args=each) for each in arguments]


def test_a_uniform_model_scores_what_arithmetic_says(uniform):
    model, nats = get_model("blt").create_from_arg_string("checkpoint=uniform,device=cpu"), math.log(260)
    assert score(uniform, DOCUMENTS).bpb == pytest.approx(math.log2(260))
    values = model.loglikelihood(requests(("", "é"), ("x" * 200, " abc")))
    assert values == [(pytest.approx(-2 * nats), False), (pytest.approx(-4 * nats), False)]
    assert model.loglikelihood_rolling(requests(("x" * 200,), ("",))) == pytest.approx([-200 * nats, 0])


def test_the_harness_gets_greedy_text_in_the_order_asked():
    lm = zoo.lm("global")
    greedy = [lm.generate(prompt, 12, temperature=0) for prompt in ("", "b", "c")]
    plain, stopping = {"until": [], "max_gen_toks": 3}, {"until": greedy[1][2], "max_gen_toks": 3}
    answers = HarnessModel(lm).generate_until(requests(("", plain), ("b", stopping), ("c", plain)))
    assert answers == [greedy[0], greedy[1].partition(greedy[1][2])[0], greedy[2]]
    batch = lm.prepare(zoo.packed(b"ab"))
    top = int(lm.model(batch)[-1].argmax()) - 4
    assert [hit for _, hit in lm.score([Document(b"ab" + bytes([byte]), 2) for byte in (top, top ^ 1)])] == [
        True,
        False,
    ]


def write_lines(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_local_tasks_run_clean_and_noised(uniform, capsys):
    # A uniform model picks the shortest choice.
    golds = (0, 0, 0, 1)
    write_lines(
        "pick.jsonl",
        [
            {"query": f"Q{n}?", "choices": ["a", "bbb", "ccccc", "ddddd"], "gold": gold}
            for n, gold in enumerate(golds)
        ],
    )
    write_lines("last.jsonl", [{"context": "one two", "continuation": "three"}] * 2)
    Path("cute").mkdir()
    Path("cute/contains_char.tsv").write_text("input1\tinput2\tlabel\nl\tthe\tNo\nn\tand\tYes\n")
    Path("own.yaml").write_text(
        "task: own\ndataset_path: json\ndataset_kwargs: {data_files: {test: pick.jsonl}, cache_dir: hf}\ntest_split: test\n"
        "output_type: multiple_choice\ndoc_to_text: query\ndoc_to_choice: choices\ndoc_to_target: gold\n"
    )
    tasks = "tasks=[pick.jsonl,last.jsonl,cute,{task:own.yaml,num_fewshot:1}]"
    commands.blt("eval", "checkpoint=uniform", tasks, "noise=[antspeak,upper_case]", "output=out.json")
    result = read_json("out.json")
    for run in (result["tasks"], *result["noised"].values()):
        assert run["pick"]["acc"] == run["own"]["acc"] == 0.75
        assert (run["pick"]["chance"], run["pick"]["items"]) == (0.25, 4)
        assert run["last"]["acc"] == run["cute_contains_char"]["exact_match"] == 0
    assert "antspeak" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.jsonl", '{"query": "q", "choices": ["a", "b"], "gold": 2}', "line 1: gold is 2"),
        ("t.jsonl", '{"query": "q", "choices": ["a", ""], "gold": 0}', "none empty"),
        ("t.jsonl", '{"context": "a", "continuation": "b"}\n{"context": "a"}', "line 2: expected context"),
        ("t.jsonl", '{"context": ', "line 1: not valid JSON"),
        ("t.jsonl", "", "is empty"),
        ("spell.tsv", "input1\tlabel\na\tb\tc", "line 2: 3 cells"),
        ("spell.tsv", "input1,label\na,b", "tab-separated header"),
        ("other.tsv", "", "not named as a CUTE task"),
    ],
)
def test_a_malformed_task_file_is_an_error_with_its_line(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(BLTError, match=message):
        read_task_files(Path(name))


def test_the_papers_suite_is_known_to_the_harness_and_runs_code_only_on_request(uniform, capsys, monkeypatch):
    # Indexing all of the harness's tasks takes half a minute.
    folders = ("arc", "hellaswag", "piqa", "mmlu/default", "mbpp", "humaneval")
    paths = [str(Path(lm_eval.tasks.__file__).parent / name) for name in folders]
    manager = lm_eval.tasks.TaskManager(include_defaults=False, include_path=paths)
    monkeypatch.setattr(lm_eval.tasks, "TaskManager", lambda **_: manager)
    # The last two of its tasks run code, and names are checked in order.
    assert "mbpp runs the code" in refusal(capsys, "eval", "checkpoint=uniform", "suite=paper")


def test_cute_prompts_end_where_the_answer_starts():
    for template in TEMPLATES.values():
        *inputs, label = template.examples[0]
        prompt = template.prompt(inputs)
        assert prompt.startswith(f'{prompt.rpartition(chr(10) * 2)[2]}{label}"\n')


def test_each_noise_does_what_the_paper_says():
    text = "ab" * 500
    noised = {name: Noise(name).completion(f" {text}\n") for name in STRATEGIES}
    assert all(each[0] + each[-1] == " \n" for each in noised.values())
    noised = {name: each.strip() for name, each in noised.items()}
    assert noised["antspeak"] == " ".join("AB" * 500)
    assert noised["upper_case"] == "AB" * 500
    assert len(noised["drop"]) == 900
    assert (noised["random_case"].lower(), sum(map(str.isupper, noised["random_case"]))) == (text, 500)
    assert noised["repeat"].count("baa") + noised["repeat"].count("abb") in (199, 200)
    assert "a" * 5 not in noised["repeat"]
    assert Noise("drop").prompt(text) == Noise("drop").prompt(text) != Noise("drop", seed=1).prompt(text)
    assert Noise("drop", on="prompt").completion(text) == Noise("drop", on="completion").prompt(text) == text


@pytest.mark.parametrize("label", ["No", "Yes", "four", "fives"])
def test_cute_leaves_room_for_the_right_answer_and_its_stop(label):
    Path("tasks/cute").mkdir(parents=True)
    Path("tasks/cute/spell_inverse.tsv").write_text(f"label\tid\tinput1\n{label}\t7\tx\n")
    (task,) = read_task_files(Path("tasks"))
    assert task.items[0]["target"] == label
    options = _generation_options(task.settings["generation_kwargs"])
    assert options["max_new_bytes"] >= len(label + options["stop"][0])
