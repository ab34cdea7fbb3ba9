import subprocess
import sys

import pytest
import torch

from blt.batch import BOS, EOS, PatchLayout, Segment, Segments, bucket_size
from tests.commands import FIXTURES


def test_importing_and_loading_are_light_and_change_no_global_state():
    program = f"""
import sys, torch, blt
state = lambda: (torch.get_rng_state().tolist(), torch.get_default_dtype(), torch.is_grad_enabled())
before = state()
blt.load({str(FIXTURES / "released-format" / "meta")!r}).log_probs("abc")
assert state() == before
heavy = {{"lightning", "hydra", "omegaconf", "datasets", "wandb", "transformers", "tokenizers"}} & set(sys.modules)
assert not heavy, heavy
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_document_is_bos_then_bytes_then_eos():
    assert Segment.of(b"\0\xff").ids.tolist() == [BOS, 4, 259, EOS]
    assert Segment.of(b"abc", 1, 3).ids.tolist() == [101, 102, 103]
    assert Segment.of(b"abc", 3).ids.tolist() == [103, EOS]


def test_each_position_feeds_its_own_patch_and_reads_the_latest_finished_one():
    ends = torch.tensor([1, 0, 0, 1, 0, 1, 0, 1, 0, 1]).bool()
    layout = PatchLayout.of(ends, Segments.of([7, 3]))
    unread = layout.slots - 1
    assert layout.own.tolist() == [0, 1, 1, 1, 2, 2, unread, 3, 4, 4]
    assert layout.read.tolist() == [0, 0, 0, 1, 1, 2, 2, 3, 3, 4]
    assert layout.segments.lengths == (3, 2, 3)


def test_buckets_are_few_and_tight():
    sizes = {count: bucket_size(count) for count in range(1024, 2048)}
    assert len(set(sizes.values())) <= 33
    assert all(count <= size <= count * 33 / 32 for count, size in sizes.items())


@pytest.mark.slow
def test_training_and_evaluating_import_no_optional_package():
    program = """
import sys
import torchmetrics  # It imports transformers wherever that is installed.
sys.modules.update(dict.fromkeys(["lm_eval", "peft", "fastapi", "uvicorn", "submitit", "transformers"]))
import blt.training.fit, blt.cli.train, blt.cli.eval
"""
    subprocess.run([sys.executable, "-c", program], check=True)
