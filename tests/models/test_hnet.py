from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import blt
from blt.batch import Batch, PatchLayout, Segment, Segments
from blt.models.build import initialised
from blt.models.hnet.config import StageConfig
from blt.models.hnet.parts import Chunks, Decoder, Encoder, Latent
from blt.reports.patch_views import Scheme
from blt.training.config import OptimizerConfig
from blt.training.optimizer import treatment
from tests import zoo
from tests.commands import FIXTURES, read_json, stages


def test_a_stage_gives_the_outputs_and_gradients_of_its_authors_code():
    given = read_json(FIXTURES / "hnet-stage.json")
    known = {key: torch.tensor(value) for key, value in given.items() if key != "about"}
    stage = StageConfig(zoo.stack(width=4), zoo.stack(width=4), given["target"])
    encoder, decoder, segments = (
        Encoder(stage, 4, True),
        Decoder(stage),
        Segments.of(given["segment_lengths"]),
    )
    a, b, states = encoder.router.previous.weight, encoder.router.current.weight, known["encoder_output"]
    a.data, b.data, decoder.residual.weight.data = known["A"], known["B"], known["R"]

    chances = encoder.chances(states.requires_grad_(), segments)
    chunks = Chunks(states, segments, PatchLayout.of(chances > 0.5, segments), chances)
    inner = (states[chunks.last] @ known["inner"].T).tanh()
    decoder_input = decoder.input(states, chunks.spread(chunks.smoothed(inner)))
    ratio_loss = chunks.ratio_losses(given["target"], torch.zeros(len(states), dtype=torch.int64), 1)[0]
    grads = torch.autograd.grad((decoder_input * known["weights"]).sum() + ratio_loss, [states, a, b])

    found = {
        "p": chances,
        "selected": chunks.layout.ends,
        "decoder_input": decoder_input,
        "ratio_loss": ratio_loss,
    }
    found |= zip(("grad_encoder_output", "grad_A", "grad_B"), grads, strict=True)
    torch.testing.assert_close(found, {key: known[key] for key in found}, atol=1e-5, rtol=0)


def rows(*starts):
    """Each of two segments."""
    segments = [
        Segment.of(zoo.PROSE[start:], stop=stop) for start in starts for stop in (start + 1, 47 - start)
    ]
    return replace(Batch.pack(segments), rows=Segments.of([48] * len(starts)))


@pytest.mark.parametrize(
    ("name", "terms"), [("hnet", ["ratio"]), ("hnet_two_stages", ["ratio", "inner_ratio"])]
)
def test_the_ratio_losses_patch_counts_and_gradients_of_rows_add_up(name, terms):
    model = zoo.lm(name).model
    together, *parts = (model.run(rows(*starts)) for starts in ((0, 7, 20), (0,), (7, 20)))
    assert list(together.terms) == terms
    for depth, term in enumerate(terms):
        torch.testing.assert_close(together.terms[term].total, sum(each.terms[term].total for each in parts))
        assert together.layouts[depth].count == sum(each.layouts[depth].count for each in parts)
    totals = [
        each.losses.sum() + sum(term.total for term in each.terms.values()) for each in (together, *parts)
    ]
    whole, added = (
        torch.autograd.grad(each / 144, list(model.parameters())) for each in (totals[0], sum(totals[1:]))
    )
    torch.testing.assert_close(whole, added, atol=1e-5, rtol=1e-4)


def test_the_ratio_loss_is_one_at_the_target():
    segments, ends = Segments.of([12]), torch.arange(12) % 4 == 0
    chunks = Chunks(torch.empty(12, 0), segments, PatchLayout.of(ends, segments), torch.full((12,), 0.25))
    assert chunks.ratio_losses(4, torch.zeros(12, dtype=torch.int64), 1).item() == pytest.approx(1)


@pytest.mark.parametrize(
    "changes", [{}, {"has_router": False}, {"middle": StageConfig(zoo.stack(), zoo.stack(), 2)}]
)
def test_flops_are_those_that_torch_counts_at_the_real_sizes(changes, monkeypatch):
    config = replace(zoo.HNET, encoder=zoo.stack(), decoder=zoo.stack(), **changes)
    batch = rows(*range(8)) if config.has_router else zoo.patcher("space").patch(rows(*range(8)))
    with FlopCounterMode(display=False) as counter:
        counts = [len(batch), *(layout.slots for layout in initialised(config, 0).run(batch).layouts)]
    monkeypatch.setattr("blt.nn.mixers.attention.mean_keys", lambda *_: 0)
    expected = len(batch) * config.flops_per_byte(*(a / b for a, b in pairwise(counts)))
    assert counter.get_flop_counts()["Global"][torch.ops.aten.mm] == pytest.approx(expected)


def test_each_level_learns_at_the_rate_of_the_papers_formula():
    def level(width):
        return zoo.stack(1, width)

    sizes = {"encoder": level(16), "decoder": level(16), "middle": StageConfig(level(24), level(24), 3.0)}
    model = replace(zoo.HNET, **sizes, latent=level(32), target_patch_size=3.0, rates_by_stage=True).build()
    names = ("head", "encoder.0.norm", "decoder.1.norm", "encoder.1.norm", "decoder.0.norm", "latent.norm")
    rates = [treatment(model, f"{name}.weight", OptimizerConfig(lr=1.0))[1] for name in names]
    assert rates == pytest.approx([3.0, 3.0, 3.0, 1.4, 1.4, 0.7], abs=0.04)


@pytest.mark.parametrize("name", ["hnet", "hnet_two_stages"])
def test_the_latent_transformer_runs_once_for_each_patch_of_the_last_stage(name, monkeypatch):
    lm, sizes, forward = zoo.lm(name), [], Latent.forward
    monkeypatch.setattr(Latent, "forward", lambda *given: sizes.append(len(given[1])) or forward(*given))
    text = lm.generate(b"", 45, seed=0, allow_eos=False)
    steps = sizes[1:]  # The first pass is that over the prompt.
    patches = Scheme.all_of("model", lm)[-1].patches(text)
    assert steps == [1] * (len(patches) - 1)
    assert 1 < len(patches) < 35


def test_the_patcher_decides_whether_there_is_a_router():
    (learned,), (by_rule,) = (
        stages("model=hnet_micro", key) for key in ("patcher.patch_size=6", "patcher=space")
    )
    assert (learned.patcher, learned.model.patch_targets) == (None, (6,))
    assert (by_rule.patcher.kind, by_rule.model.patch_targets) == ("space", (None,))
    assert [each.stage for each in stages("model=hnet_micro", "patcher=entropy")] == ["entropy_lm", "blt"]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("patcher=learned", "needs a model with a router"),
        ("model=hnet_micro patcher.patch_size=1", "above 1"),
        ("model=hnet_micro patcher.max_length=9", "max_length"),
        ("model=hnet_micro model.latent.width=16", "widths cannot shrink"),
        ("model=hnet_micro model.decoder.width=16", "must equal encoder.width"),
        ("model=hnet_micro model.ratio_weight=-1", "ratio_weight"),
        ("model=hnet2_micro model.middle.patch_size=1", "above 1"),
    ],
)
def test_what_cannot_work_is_refused(keys, cause):
    with pytest.raises(blt.BLTError, match=cause):
        stages(*keys.split())
