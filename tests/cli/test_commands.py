import io
import json
import re
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import blt
from tests import commands
from tests.commands import FIXTURES, read_json, refusal

RELEASED = FIXTURES / "released-format" / "meta"
AWKWARD = "a, \"b\" 'c' ${d} [e]=字\\ {f}"


def test_eval_takes_the_newest_model_and_its_held_out_data(trained, capsys):
    assert "no finished model" in refusal(capsys, "eval")
    shutil.copytree(trained, "outputs/a")
    commands.blt("eval", "max_bytes=2048", "output=result.json")
    assert "outputs/a/blt" in capsys.readouterr().err
    assert read_json("result.json")["bpb"] == pytest.approx(
        read_json(trained / "blt/metrics.json")["valid_bpb"], abs=1e-5
    )


def test_eval_scores_a_whole_file_and_named_sets(capsys):
    Path("my text (1).txt").write_text(text := "Some text. " * 200)
    Path("b.txt").write_text("Other text.")
    commands.blt(
        "eval",
        f"checkpoint={RELEASED}",
        "data.path=my text (1).txt",
        "+sets.other=b.txt",
        "output=result.json",
    )
    result, bits = read_json("result.json"), -blt.load(RELEASED).log_probs(text).mean().item() / 0.693147
    assert (result["bytes"], result["documents"], result["sets"]["other"]["bytes"]) == (2211, 2, 11)
    assert result["sets"]["my text (1).txt"]["bpb"] == pytest.approx(bits, abs=1e-4)
    assert f"{bits:.3f}" in capsys.readouterr().out


@pytest.mark.parametrize("prompt", [AWKWARD, "", "null", "long " * 300], ids=len)
def test_generate_takes_any_prompt_from_an_argument_a_file_or_standard_input(prompt, capsys, monkeypatch):
    Path("prompt.txt").write_text(prompt)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(prompt.encode())))
    expected = blt.load(RELEASED).generate(prompt, 30, seed=1, stop=[",", "z"])
    for source in ([f"prompt={prompt}"], ["file=prompt.txt"], []):
        commands.blt(
            "generate",
            f"checkpoint={RELEASED}",
            "device=cpu",
            "max_new_bytes=30",
            "seed=1",
            "stop=,",
            "stop=z",
            *source,
        )
        assert capsys.readouterr().out == expected + "\n"


HOSTILE = "<script>alert(1)</script> $x_$ [red]\x1b[2J\u202e字"


def test_the_viewer_keeps_the_users_text_as_text(capsys):
    for name in ("page.html", "plot.svg", "plot.png"):
        commands.blt(
            "patch",
            f"checkpoint={RELEASED}",
            f"text={HOSTILE}",
            "schemes=[model,strided:99]",
            f"output={name}",
        )
    shown = capsys.readouterr().out
    assert r"<script>alert(1)</script> $x_$ [red]\x1b[2J\u202e字" in shown
    assert not re.search("[\x1b\u202e]", shown)
    page = Path("page.html").read_text()
    assert "&lt;script&gt;alert(1)" in page
    assert not re.search(r'<script|src=|href="http', page)
    assert ElementTree.parse("plot.svg").getroot().tag.endswith("svg")


def test_the_viewer_gives_json_and_shows_a_split_character(capsys):
    commands.blt("patch", f"checkpoint={RELEASED}", "text=Hello, BLT!", "json=true")
    view = json.loads(capsys.readouterr().out)
    assert view["schemes"]["model"]["lengths"] == [5, 2, 4]
    assert [
        index for index, value in enumerate(view["entropies"]) if index and value > view["threshold"]
    ] == [5, 7]
    commands.blt("patch", "patcher=strided", "patcher.patch_size=2", "text=a字é")
    assert r"a\xe5│\xad\x97│é│" in capsys.readouterr().out
    assert "max_bytes=3" in refusal(capsys, "patch", "patcher=space", "text=four", "max_bytes=3")
    assert "empty" in refusal(capsys, "patch", "patcher=space", "text=")


def test_the_viewer_shows_characters_above_their_bytes(capsys):
    commands.blt("patch", "patcher=byte", "text=a字 हिन्दी\uffff", "output=plot.svg")
    assert capsys.readouterr().out.startswith("a字 हिन्दी")
    drawn = [each.text for each in ElementTree.parse("plot.svg").iter("{http://www.w3.org/2000/svg}text")]
    assert {"字", "हि", "न्दी", "e5", "ad", "97"} <= set(drawn)


def test_the_viewer_measures_a_corpus(corpus, capsys):
    arguments = (
        f"checkpoint={RELEASED}",
        f"data.path={corpus}/1*",
        "schemes=[monotonic,strided:5]",
        "patch_size=3",
    )
    commands.blt("patch", *arguments, "json=true", "output=sizes.html")
    schemes = json.loads(capsys.readouterr().out)["schemes"]
    assert schemes["strided:5"]["histogram"] == {"5": 2200}
    assert schemes["monotonic"]["patch_size"] == pytest.approx(3, rel=0.02)
    sizes = [size for _, size in schemes["monotonic"]["patch_size_by_threshold"]]
    assert sizes == sorted(sizes) != sizes[::-1]
    assert "<svg" in Path("sizes.html").read_text()


def plan(*arguments):
    commands.blt("plan", *arguments, "output=plan.json")
    return read_json("plan.json")


@pytest.mark.slow
def test_the_plan_has_the_papers_sizes_and_flops():
    one = plan("experiment=paper_1b")
    assert (one["parameters"]["total"], one["parameters"]["hash_tables"]) == (4_533_879_808, 3_072_012_288)
    assert plan("stage=entropy_lm", "experiment=paper_1b")["parameters"]["total"] == 99_512_064
    assert one["flops_per_byte"]["forward_by_the_paper"] == pytest.approx(9.24e8, abs=0.005e8)
    for size, flops in ((4.5, 3.34e9), (8, 2.00e9)):
        eight = plan("experiment=paper_8b", f"patcher.patch_size={size}", "nodes=4", "trainer.devices=8")
        assert eight["flops_per_byte"]["forward_by_the_paper"] == pytest.approx(flops, abs=0.005e9)
    keys = ("experiment=paper_8b", "patcher.patch_size=8", "nodes=4", "trainer.devices=8")
    memory = plan(*keys, "trainer.reduce_gradients=pass")["memory_gb_per_device"]
    # Between nodes, the default keeps all gradients but the tables' until the step ends.
    kept = 4 * (eight["parameters"]["total"] - eight["parameters"]["hash_tables"]) / 1e9
    assert eight["memory_gb_per_device"]["fsdp"]["typical"] == pytest.approx(memory["fsdp"]["typical"] + kept)
    assert memory["fsdp"]["typical"] < memory["fsdp"]["at_one_patch_a_byte"] < 80 < memory["ddp"]["typical"]


def test_the_plan_counts_the_data_stage_one_and_the_network(corpus):
    keys = ("experiment=paper_1b", f"data.path={corpus}", "trainer.devices=8", "nodes=2")
    fast, slow = plan(*keys), plan(*keys, "network=ethernet_10")
    text = sum(file.stat().st_size for file in Path(corpus).iterdir())
    assert fast["data"]["bytes"] == pytest.approx(0.95 * text, rel=0.02)
    assert fast["data"]["passes"] == pytest.approx(fast["run"]["bytes"] / fast["data"]["bytes"], rel=1e-3)
    assert fast["disk_gb"]["entropy_store"] == pytest.approx(2 * fast["data"]["bytes"] / 1e9, rel=1e-3)
    assert fast["time"]["hours_of"].keys() == {"stage_one", "entropy_pass", "training"}
    assert fast["verdict"]["speed_is_bound_by"] == "computing"
    assert slow["verdict"]["speed_is_bound_by"] == "the network between nodes"
    assert slow["time"]["hours"] > 2 * fast["time"]["hours"]


def test_the_plan_says_what_fits_and_its_micro_batch_does():
    keys = ("experiment=paper_1b", "stage=blt", "patcher=space", "trainer.devices=8", "gpu=a100_40gb")
    greedy = plan(*keys, "trainer.micro_batch_bytes=1_048_576")["verdict"]
    assert not greedy["fits"]
    assert plan(*keys, f"trainer.micro_batch_bytes={greedy['micro_batch_bytes']}")["verdict"]["fits"]
    assert "trainer=fsdp" in plan(*keys, "trainer.strategy=ddp")["verdict"]["because"]


def test_the_viewer_tells_models_apart_and_finds_a_patcher_in_the_working_folder(capsys):
    def schemes(*arguments):
        commands.blt("patch", "text=The ferry left", "json=true", "device=cpu", *arguments)
        return json.loads(capsys.readouterr().out)["schemes"]

    assert len(schemes(f"schemes=['model:{RELEASED}','model:{RELEASED}/../transformers']")) == 2
    assert schemes("patcher=strided", "patch_size=7")["strided"]["lengths"] == [7, 7]
    page = (commands.ROOT / "docs/extending.md").read_text()
    Path("my_patcher.py").write_text(
        next(each for each in page.split("```python") if "class AfterMarks" in each).split("```")[0]
    )
    assert schemes("patcher=custom", "patcher._target_=my_patcher.AfterMarks")["custom"]["lengths"] == [
        4,
        6,
        4,
    ]
