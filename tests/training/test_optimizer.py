from copy import deepcopy

import pytest
import torch

import blt
from blt.training.config import OptimizerConfig
from blt.training.optimizer import Optimizer, lr_factor, orthogonalize, prepare_weights, treatment
from tests import zoo
from tests.commands import stages


def backward(model, text=zoo.PROSE):
    model.zero_grad()
    model.losses(zoo.lm("global").prepare(zoo.packed(text))).mean().backward()


def trained(texts=(zoo.PROSE,) * 3, **options):
    model, config = deepcopy(zoo.lm("global").model), OptimizerConfig(lr=0.01, **options)
    prepare_weights(model, config)
    optimizer = Optimizer(model, config)
    for text in texts:
        backward(model, text)
        optimizer.scale_and_clip(torch.tensor(1.0))
        optimizer.step()
    return model


def test_it_is_torchs_adamw_with_clipping():
    model = deepcopy(zoo.lm("global").model)
    matrices, norms = ([each for each in model.parameters() if each.ndim == rank] for rank in (2, 1))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": norms, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95), eps=1e-4)
    for _ in range(3):
        backward(model)
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2) > 0.2
        optimizer.step()
    ours = trained(clip=0.2, embedding_weight_decay=0.1, eps=1e-4)
    torch.testing.assert_close(ours.state_dict(), model.state_dict(), atol=1e-5, rtol=0)


def test_sparse_updates_equal_dense_ones_on_touched_rows_and_leave_the_others():
    torch.testing.assert_close(
        trained(sparse_hash_updates=True, eps=1e-4).state_dict(),
        trained(eps=1e-4).state_dict(),
        atol=1e-5,
        rtol=0,
    )
    once, twice = (
        trained(texts, sparse_hash_updates=True).encoder.embedding.hash_tables[0].weight
        for texts in ([zoo.PROSE], [zoo.PROSE, b"a"])
    )
    assert (once != twice).any(1).sum() == 2


@pytest.mark.parametrize("shape", [(2, 16, 64), (2, 64, 16), (2, 16, 24)])
def test_muon_keeps_directions_and_evens_out_their_sizes(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    sizes = u.mT @ orthogonalize(matrices) @ vh.mT
    torch.testing.assert_close(sizes, torch.eye(16).expand(2, -1, -1) * sizes, atol=1e-4, rtol=0)
    assert (sizes.diagonal(dim1=1, dim2=2) - 0.95).abs().max() < 0.3


def test_frozen_parts_stay_and_scaled_parts_move_less():
    before = zoo.lm("global").model.state_dict()
    after = trained(
        [zoo.PROSE], freeze=("hash_tables",), lr_scale={"latent": 0.5}, weight_decay=0
    ).state_dict()
    for name, value in before.items():
        expected = 0 if "hash_tables" in name else 0.005 if name.startswith("latent") else 0.01
        assert (after[name] - value).abs().max().item() == pytest.approx(expected, rel=0.01), name


def test_schedules():
    cosine = OptimizerConfig(lr=1, warmup_steps=10, final_lr_fraction=0.1)
    assert [lr_factor(cosine, step, 110) for step in (0, 9, 10, 60, 110)] == pytest.approx(
        [0.1, 1, 1, 0.55, 0.1]
    )
    wsd = OptimizerConfig(lr=1, warmup_steps=10, schedule="wsd", decay_fraction=0.2)
    assert [lr_factor(wsd, step, 110) for step in (4, 50, 90, 100, 110)] == pytest.approx([0.5, 1, 1, 0.5, 0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_with_a_base_width_a_step_has_the_same_effect_at_any_width(name):
    def moved(width, *keys):
        """The last states, and the logits by the head's change alone."""
        keys += (f"model.width={width}", f"model.heads={width // 16}", "optimizer.embedding_lr_scale=1e-3")
        keys += ("model=byte_micro", "model.layers=1", f"optimizer={name}", "optimizer.lr=1e-4")
        model, batch = blt.build(*keys).model, zoo.packed(zoo.PROSE)
        optimizer, before = Optimizer(model, stages(*keys)[-1].optimizer), model.run(batch, with_states=True)
        before.losses.mean().backward()
        optimizer.step()
        states = before.states["bytes"]
        changes = (
            model.run(batch, with_states=True).states["bytes"] - states,
            model.head(states) - before.logits,
        )
        return torch.stack([each.std() for each in changes])

    assert (moved(768) / moved(192)).max() > 3
    ratios = moved(768, "optimizer.base_width=192") / moved(192, "optimizer.base_width=192")
    assert ratios.tolist() == pytest.approx([1, 1], abs=0.5)


def test_with_a_base_width_the_automatic_rate_does_not_fall_as_well():
    assert stages("model=blt_1b", "optimizer.base_width=64")[-1].optimizer.lr == 3e-3


def test_with_a_base_width_a_tied_table_counts_as_a_head_and_a_rank_is_no_width():
    model = blt.build("model=byte_micro", "model.tie_embeddings=true").model
    config = OptimizerConfig(lr=1.0, base_width=16, lora_rank=2)
    prepare_weights(model, config)
    rates = {name: treatment(model, name, config)[1] for name, _ in model.named_parameters()}
    assert {rate for name, rate in rates.items() if "embedding" in name} == {16 / model.config.width}
    assert {rate for name, rate in rates.items() if "lora_B" in name} == {1}
