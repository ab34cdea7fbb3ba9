"""Schedules of the batch, the context and the patch size."""

from itertools import accumulate, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Callback

import blt
from blt.data.rows import StepShape
from blt.training.schedules import Schedule, ScheduleConfig
from tests import commands
from tests.commands import logged, read_json, refusal, start, take_back, train, training, wait, weights

SIZES = ("model.context=128", "trainer.batch_bytes=1024", "trainer.log_every=1", "trainer.max_steps=12")
BATCH, CONTEXT = "schedule.batch_bytes=[[0,256],[6,1024]]", "schedule.context=[[0,32],[3,32],[6,128]]"
PATCHES = "schedule.patch_size=[[0,2],[4,2],[8,4]]"
ALL = (*SIZES, BATCH, CONTEXT, PATCHES)


@st.composite
def points(draw, least, most):
    steps = [0, *accumulate(draw(st.lists(st.integers(1, 9), max_size=3)))]
    return tuple((step, draw(st.integers(least, most))) for step in steps) if len(steps) > 1 else ()


@given(points(1, 640), points(16, 64), points(1, 9), st.integers(1, 3), st.integers(1, 3))
def test_every_row_is_read_once_and_in_order(batch, context, patch_size, passes, ranks):
    config = ScheduleConfig(batch, context, patch_size)
    schedule, shape, steps = Schedule(config, 10, 64), StepShape(10, passes, ranks), config.steps + 2
    sizes = [schedule.at(step) for step in range(steps)]
    read = [
        row
        for micro_step in range(steps * passes)
        for rank in range(ranks)
        for row in shape.indices(micro_step, rank, schedule.rows_before)
    ]
    assert read == [*range(sum(each.rows for each in sizes))]
    for count in range(steps + 1):
        assert [each for each, times in schedule.runs(count) for _ in range(times)] == sizes[:count]
    assert sizes[-2:] == [(10, 64, None)] * 2
    assert all(sizes[step].rows == max(value // 64, 1) for step, value in batch[:-1])
    assert all(sizes[step].context == value // 16 * 16 for step, value in context[:-1])
    assert all(sizes[step].patch_size == value for step, value in patch_size[:-1])


class Seen(Callback):
    def __init__(self):
        self.batches = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.batches.append(batch)


def test_a_run_follows_them_and_counts_their_flops(corpus):
    keys = training(corpus, *ALL, "patcher=strided", "patcher.patch_size=8", "trainer.max_flops=8e9")[1:]
    run = blt.train(*(each for each in keys if "max_steps" not in each), callbacks=[seen := Seen()])
    assert [len(each) for each in seen.batches[:8]] == [256, 384, 512, 640, 768, 896, 1024, 1024]
    assert [each.segments.longest for each in seen.batches[:8]] == [32, 32, 32, 32, 64, 96, 128, 128]
    for batch, stride in zip(seen.batches, [2, 2, 2, 2, 2, 2, 3, 3, 8, 8], strict=False):
        assert batch.patches.ends.equal(batch.segments.positions % stride == 0)
    flops = logged(run.folder, "train_flops")
    assert flops[1] < 256 * 3 * run.load().model.config.flops_per_byte(2)
    assert run.metrics["total_flops"] == pytest.approx(8e9, abs=flops[12] - flops[11])
    assert run.load().patch_size == blt.load(run.folder / "best").patch_size == pytest.approx(8, rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [(), ("schedule.context=[]",), ("patcher=space",), ("patcher=entropy_head",), ("model=hnet_micro",)],
    ids=["live", "stored", "space", "entropy_head", "hnet"],
)
def test_a_resume_is_exact(corpus, keys, capsys):
    keys = (*ALL, "trainer.checkpoint_every=5", "trainer.keep_checkpoints=3", *keys)
    train(corpus, *keys)
    whole, sizes = weights("run/blt"), logged("run/blt", "patch_size")
    if "model=hnet_micro" not in keys:
        assert sizes[4] == pytest.approx(2, rel=0.25)
        assert sizes[12] > 3.3
    take_back("run/blt", 5)
    assert "schedule.patch_size" in refusal(capsys, *training(corpus, *keys, "schedule.patch_size=[]"))
    train(corpus, *keys)
    assert weights("run/blt") == whole


def test_a_router_aims_at_the_scheduled_size():
    model, batch = blt.build("model=hnet_micro").model, blt.Batch.of_texts([commands.TEXT[:200]])
    other = blt.build("model=hnet_micro", "patcher.patch_size=2").model
    assert model(batch).terms["ratio"].total != other(batch).terms["ratio"].total
    model.scheduled_patch_size = 2.0
    assert model(batch).terms["ratio"].total == other(batch).terms["ratio"].total


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_and_accumulation_do_not_change_them(corpus, strategy):
    train(corpus, *ALL, "run_dir=alone")
    keys = (*ALL, f"trainer={strategy}", "trainer.micro_batch_bytes=256", "entropy_model=alone/entropy_lm")
    assert wait(start(training(corpus, *keys), 2)) == [0, 0]
    for column in ("loss", "patch_size", "train_bytes"):
        assert logged("run/blt", column) == pytest.approx(logged("alone/blt", column), rel=1e-4)


@pytest.mark.slow
def test_a_continuation_and_a_plan_count_the_same_rows(corpus):
    keys = (*SIZES, BATCH, "patcher=strided", "optimizer.final_lr_fraction=1", "optimizer.warmup_steps=0")
    train(corpus, *keys, "run_dir=whole")
    train(corpus, *keys, "trainer.max_steps=8", "run_dir=short")
    blt.train("continue_from=short", "trainer.max_steps=12", "run_dir=run")
    assert weights("run/blt") == weights("whole/blt")
    read = logged("run/blt", "train_bytes").values()
    assert [b - a for a, b in pairwise([0, *read])][4:8] == [768, 896, 1024, 1024]
    commands.blt("plan", *training(corpus, *keys)[1:], "output=plan.json")
    assert read_json("plan.json")["run"]["bytes"] == max(read)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (("schedule.context=[[0,32]]",), "two or more"),
        (("schedule.context=[[0,32],[0,64]]",), "rise from 0"),
        (("schedule.context=[[0,8],[2,64]]",), "must be 16"),
        (("schedule.context=[[0,32],[2,256]]",), "cannot exceed model.context"),
        (("schedule.batch_bytes=[[0,32],[2,2048]]",), "cannot exceed trainer.batch_bytes"),
        (("schedule.batch_bytes=[[0,32],[10000000000,64]]",), "at most 1,000,000"),
        (("schedule.patch_size=[[0,nan],[2,2]]",), "must be 1 to"),
        ((PATCHES, "model=byte_micro"), "whose size can be chosen"),
        ((PATCHES, "model=megabyte_micro"), "whose size can be chosen"),
        (("schedule.context=[0,32]",), "such as [[0,256]"),
        (("schedule.patch_size=[[0,1],[2,2]]", "patcher=entropy_head"), "1.25 or more"),
        ((BATCH, "trainer.max_steps=6", "patcher=space"), "spans 6 steps"),
    ],
)
def test_refusals(corpus, capsys, keys, cause):
    assert cause in refusal(capsys, *training(corpus, *SIZES, *keys))


def test_a_run_goes_on_once_its_refused_schedule_is_mended(corpus, capsys):
    keys = ("schedule.patch_size=[[0,50],[2,50]]", "patcher=space")
    assert "the nearest on this data" in refusal(capsys, *training(corpus, *keys))
    train(corpus, *keys, "schedule.patch_size=[[0,2],[2,2]]")
    assert logged("run/blt", "patch_size")[4] < 4


@pytest.mark.gpu
def test_on_a_gpu(corpus):
    train(corpus, *ALL, "trainer.accelerator=cuda")
    sizes = logged("run/blt", "patch_size")
    assert sizes[4] == pytest.approx(2, rel=0.25)
    assert sizes[12] > 3.3
