"""A value means the same wherever it is written, and one that means nothing is named."""

import shutil
from pathlib import Path

import pytest
import yaml

import blt
from blt.compose import CONFIGS, generated
from blt.config.schema import flatten
from tests import commands, zoo
from tests.commands import FIXTURES, read_json, refusal, stages, stop_at, train, training, weights

RELEASED = FIXTURES / "released-format" / "meta"


def experiment(text):
    Path("my conf/experiment").mkdir(parents=True, exist_ok=True)
    Path("my conf/experiment/mine.yaml").write_text(f"# @package _global_\n{text}")
    return "--config-dir", "my conf", "experiment=mine"


@pytest.mark.slow
def test_init_from_takes_a_context_from_wherever_it_is_written(trained, caplog):
    def context(*arguments):
        return stages(*arguments)[-1].model.context

    assert context(f"init_from={trained}") == 128
    assert context(f"init_from={trained}", "model.context=512") == 512
    assert context(f"init_from={RELEASED}", "experiment=smoke") == 128 != context(f"init_from={RELEASED}")
    assert not caplog.text
    assert context(f"init_from={trained}", *experiment("model: {context: 512, latent: {layers: 3}}")) == 512
    assert "model.latent.layers has no effect: init_from decides it" in caplog.text


@pytest.mark.parametrize(
    ("others", "key"),
    [
        (["stage=blt"], "entropy.model=entropy_cnn"),
        (["patcher=space"], "entropy.max_steps=3"),
        (["patcher=space"], "entropies=live"),
        (["stage=entropy_lm"], "patcher.patch_size=3"),
        (["trainer.max_flops=1e12"], "trainer.max_steps=3"),
        (["patcher.threshold=2"], "patcher.patch_size=3"),
        ([], "optimizer.muon_lr=0.1"),
        ([], "optimizer.decay_fraction=0.5"),
        ([], "trainer.replicate_nodes=true"),
        ([], "data.hub_split=test"),
    ],
)
def test_a_key_with_no_effect_is_named(others, key, caplog):
    stages("experiment=smoke", *others)
    assert not caplog.text
    stages(*others, key)
    assert f"{key.partition('=')[0]} has no effect" in caplog.text


def test_other_commands_name_such_keys_too(capsys):
    Path("a.txt").write_text("some text")
    commands.blt("eval", f"checkpoint={RELEASED}", "data.path=a.txt", "trainer=ddp", "trainer.precision=bf16")
    assert "trainer.precision has no effect: use dtype" in capsys.readouterr().err
    assert "Unknown key dtype" in refusal(capsys, "patch", "patcher=space", "text=a", "dtype=bfloat16")


def test_a_mixture_takes_a_new_source_and_the_log_lists_those_in_force(capsys):
    shutil.copytree(FIXTURES / "faults/mixture-override", ".", dirs_exist_ok=True)
    commands.blt("prepare", "--config-dir", "conf", "experiment=mix", "data.sources={gamma:{path:c.txt}}")
    assert "alpha (a.txt) 60.0%, beta (b.txt) 20.0%, gamma (c.txt) 20.0%" in capsys.readouterr().err
    changed = stages(
        "--config-dir=conf", "experiment=mix", "~data.sources.alpha", "data.sources.beta.weight=2"
    )
    assert changed[-1].data.sources == {"beta": {"path": "b.txt", "weight": 2}}


def test_every_command_reads_config_folders_and_paths_as_train_does(trained, capsys):
    commands.blt("plan", *experiment("trainer: {max_steps: 7}"), "output=my plan.json")
    assert read_json("my plan.json")["run"]["steps"] == 7
    shutil.copytree(trained, "my runs (1)")
    commands.blt("report", "runs=my runs (1)")
    assert "No such model: my llama" in refusal(capsys, "plan", "latent_from=my llama")


def test_released_ways_of_writing_a_config_still_work():
    mine = experiment(
        "defaults:\n  - override /entropy/model: entropy_cnn\n  - override /entropy/optimizer: adamw"
    )
    first, last = stages(*mine, "model.latent.window=9", "optimizer.muon_lr=0.5")
    assert (first.model.kind, first.optimizer.name) == ("byte_cnn", "adamw")
    assert (last.model.latent.window, last.optimizer.muon_lr) == (9, 0.5)
    assert stages("entropy.optimizer=paper", "model.latent.window=9")[0].optimizer.lr == 4e-4
    with pytest.raises(blt.BLTError, match=r"without the \+"):
        stages("+optimizer.muon_lr=0.5")


@pytest.mark.parametrize("flag", ["--config-path", "--config-dir"])
@pytest.mark.slow
def test_a_runs_own_config_repeats_the_run(trained, flag):
    commands.blt("train", flag, trained / "blt", "--config-name", "config")
    (again,) = Path("outputs/blt").iterdir()
    assert weights(again) == weights(trained / "blt")
    assert [path.name for path in Path("outputs").iterdir()] == ["blt"]


@pytest.mark.slow
def test_a_budget_keeps_its_steps_when_the_project_moves(corpus, trained, monkeypatch, capsys):
    shutil.copytree(trained / "entropy_lm", "project/one")
    monkeypatch.chdir("project")
    options = ("stage=blt", "trainer.max_flops=1e10")
    stop_at(2, monkeypatch)
    with pytest.raises(SystemExit):
        train(corpus, *options, "entropy_model=one")
    (planned,) = (line for line in capsys.readouterr().err.splitlines() if " steps of " in line)
    Path.cwd().rename("../renamed")
    train(corpus, *options)
    assert planned in capsys.readouterr().err


@pytest.mark.slow
def test_a_blt_that_lends_its_entropy_model_charges_only_that(corpus, trained):
    for name in ("entropy_lm", "blt"):
        train(
            corpus, "stage=blt", f"entropy_model={trained / name}", "trainer.max_flops=7e9", f"run_dir={name}"
        )
    assert read_json("blt/metrics.json")["total_flops"] == read_json("entropy_lm/metrics.json")["total_flops"]


@pytest.mark.parametrize(
    "change",
    [
        "model.latent.layers=1e9",
        "entropy.model.layers=1e9",
        "model.encoder.width=1e15",
        "model.context=1e12",
        "model.cross_attention.k=1e9",
        "model.ngrams.rows=1e18",
        "trainer.batch_bytes=1e12",
        "trainer.devices=5000",
        "trainer.workers=5000",
        "trainer.max_steps=1e15",
        "trainer.max_flops=1e30",
        "trainer.max_flops=1e25",
        "entropy.max_flops=1e25",
    ],
)
@pytest.mark.slow
def test_an_absurd_size_is_refused_with_its_limit(corpus, capsys, change):
    assert "at most" in refusal(capsys, *training(corpus, change))
    assert not Path("run").exists()


def test_absurd_values_elsewhere_are_refused_too(corpus, capsys):
    assert "not a text encoding" in refusal(capsys, *training(corpus, "data.encoding=hex"))
    zoo.lm("byte_lm").save("model")
    commands.edit_json("model/config.json", lambda old: old | {"model": old["model"] | {"layers": 1e9}})
    with pytest.raises(blt.BLTError, match="layers can be at most"):
        blt.load("model")


def lineage(file):
    """The file, then the presets that it builds on, and last the name of its dataclass's defaults."""
    for entry in yaml.safe_load(file.read_text()).get("defaults", []):
        name = entry.strip("/").partition("@")[0] if isinstance(entry, str) else "_self_"
        if name in generated():
            yield name
        elif name != "_self_":
            yield name
            yield from lineage(
                next(
                    each
                    for folder in (file.parent, CONFIGS, CONFIGS / "experiment")
                    if (each := folder / f"{name}.yaml").exists()
                )
            )


def test_a_preset_repeats_no_default():
    for file in CONFIGS.glob("*/*.yaml"):
        if len(names := list(lineage(file))) == 1 and names[0] in generated():
            defaults = dict(flatten(generated()[names[0]]))
            assert not [
                key
                for key, value in flatten(yaml.safe_load(file.read_text()))
                if defaults.get(key, "?") == value
            ]


def test_the_papers_presets_inherit_from_no_laptop_preset():
    names = ("model/*_[0-9]*[mb].yaml", "optimizer/paper*.yaml")
    files = [file for pattern in names for file in CONFIGS.glob(pattern)]
    assert len(files) >= 12
    for file in files:
        assert not [
            name for name in lineage(file) if name.endswith(("tiny", "micro", "smoke", "adamw", "muon"))
        ]
