from pathlib import Path

import pytest

from tests import commands
from tests.commands import logged, read_json, refusal, training

SHORT = ("entropy.max_steps=3", "trainer.max_steps=3")


@pytest.mark.slow
def test_a_sweep_over_ranks_and_patch_sizes_runs_four_right_jobs_on_one_stage_one(corpus, capsys):
    commands.blt(*training(corpus, *SHORT, "trainer.devices=1,2", "patcher.patch_size=4,6"), "-m")
    jobs = [read_json(f"run/{job}/blt/metrics.json") for job in range(4)]
    assert [job["patch_size"] for job in jobs] == pytest.approx([4, 6, 4, 6], rel=0.15)
    assert [job["valid_bpb"] for job in jobs[2:]] == pytest.approx(
        [job["valid_bpb"] for job in jobs[:2]], abs=1e-4
    )
    assert [len(list(Path(f"run/{job}/blt/checkpoints").rglob("*.distcp"))) for job in range(4)] == [
        1,
        1,
        2,
        2,
    ]
    assert (
        len(list(Path("run").glob("entropy_lm-*"))) == len(list(Path(".cache/blt/entropies").iterdir())) == 1
    )


@pytest.mark.slow
def test_a_failed_job_spoils_no_other_and_a_rerun_repeats_none(corpus, capsys):
    arguments = [
        *training(corpus, *SHORT, "stage=blt", "patcher=strided", "patcher.patch_size=2,0,3", "seed=0,1"),
        "-m",
    ]
    assert "Job 2 of the sweep failed: patcher: patch_size must be positive" in refusal(capsys, *arguments)
    finished = {file: file.read_text() for file in Path("run").glob("*/metrics.json")}
    assert sorted(file.parent.name for file in finished) == ["0", "1", "4", "5"]
    refusal(capsys, *arguments)
    assert all(file.read_text() == text for file, text in finished.items())

    commands.blt("report", "runs=run", "output=report")
    table = Path("report/report.md").read_text()
    mean = sum(read_json(f"run/{job}/metrics.json")["valid_bpb"] for job in (4, 5)) / 2
    assert f"{mean:.3f} ± " in table.splitlines()[3]
    assert table.splitlines()[3].startswith(r"| patcher.patch\_size=3 |")
    assert Path("report/report.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_optuna_minimises_bits_per_byte(corpus):
    sweeper = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "hydra.sweeper.n_jobs=1")
    commands.blt(*training(corpus, "stage=entropy_lm", "optimizer.lr=interval(0.001,0.01)", *sweeper), "-m")
    best = min(logged(f"run/{job}", "final_valid_bpb")[4] for job in (0, 1))
    assert f"best_value: {best}" in Path("run/optimization_results.yaml").read_text()


@pytest.mark.slow
def test_submitit_jobs_run_side_by_side_and_share_stage_one(corpus):
    commands.blt(*training(corpus, *SHORT, "patcher.patch_size=4,6", "hydra/launcher=submitit_local"), "-m")
    assert [read_json(f"run/{job}/blt/metrics.json")["steps"] for job in (0, 1)] == [3, 3]
    assert len(list(Path("run").glob("entropy_lm-*"))) == 1


@pytest.mark.slow
def test_a_study_runs_its_arms_and_then_its_control(corpus):
    keys = (
        f"data.path={corpus}",
        "trainer.max_flops=8e9",
        "trainer.final_valid_bytes=2048",
        "trainer.accelerator=cpu",
    )
    commands.blt("train", "experiment=cpu/patching", "patcher=space", "run_dir=grid", *keys)
    commands.blt(
        "train", "experiment=cpu/boundaries", "arm=hnet_learned,no_latent", "seed=1", "run_dir=arms", *keys
    )
    commands.blt("report", "runs=[grid,arms]", "output=report")
    kinds = {
        str(each.parent): commands.read_json(each)["config"]["model"]["kind"]
        for each in Path().rglob("run.json")
    }
    assert kinds == {
        "grid/0/blt": "blt",
        "grid/control/0": "byte_lm",
        "arms/0/blt": "hnet",
        "arms/1": "byte_lm",
    }
    assert "arm=hnet_learned" in Path("report/report.csv").read_text()


@pytest.mark.slow
def test_an_arm_whose_stage_one_grows_with_the_budget_stays_one_arm(corpus):
    keys = (
        f"data.path={corpus}",
        "trainer.final_valid_bytes=2048",
        "trainer.accelerator=cpu",
        "calibration_tolerance=4",
        "model.ngrams.rows=101",
    )
    points = "study.point=[3e10,16],[5e10,16]"
    commands.blt("train", "experiment=cpu/scaling", "arm=blt_entropy", points, "run_dir=run", *keys)
    commands.blt("report", "runs=run", "output=report")
    assert [line.split(",")[0] for line in Path("report/report.csv").read_text().splitlines()] == [
        "arm",
        "base",
        "base",
    ]
