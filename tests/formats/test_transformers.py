"""transformers as an oracle: its BLT for ours and for the export, and its Llama for the latent transformer."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BltConfig,
    BltForCausalLM,
)

import blt
from blt import BLTError
from blt.formats.export import transformers_form
from blt.models.build import initialised
from blt.nn.config import RopeScaling
from tests import commands, zoo
from tests.commands import read_json

RELEASED_FORM = zoo.VARIANTS["released"]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"latent": zoo.stack(width=48, heads=4, kv_heads=2, rope_scaling=RopeScaling(8.0, 16))},
        zoo.cross(decoder="first", k=3, residual_scale=2.0),
    ],
)
def test_logits_and_gradients_equal_those_of_blt_for_causal_lm(changes):
    model, patcher = (
        initialised(replace(RELEASED_FORM, context=256, **changes), 0),
        zoo.patcher("global"),
    )
    config, tensors = transformers_form(model, patcher)
    peer = BltForCausalLM(BltConfig(**config))
    peer.load_state_dict(tensors)
    batch = patcher.patch(zoo.packed(zoo.PROSE[:200]))
    lengths = torch.tensor([0, *(batch.patches.ends.nonzero()[:, 0] + 1).tolist(), len(batch) + 1]).diff()
    ours, theirs = (
        model(batch),
        peer(batch.inputs[None], patch_lengths=lengths[None], use_cache=False).logits[0],
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)

    for logits in (ours, theirs):
        F.cross_entropy(logits, batch.targets).backward()
    model.load_state_dict({name: weight.grad for name, weight in model.named_parameters()})
    our_grads = transformers_form(model, patcher)[1]
    their_grads = {name: weight.grad for name, weight in peer.named_parameters() if "patcher" not in name}
    torch.testing.assert_close(
        {name: our_grads[name] for name in their_grads}, their_grads, atol=1e-6, rtol=1e-4
    )


def test_an_exported_model_scores_and_generates_in_transformers_and_imports_unchanged(trained):
    commands.blt("export", f"checkpoint={trained}", "output=exported")
    lm, text = blt.load(trained), "def <s> wrap(text, width=70):\n    return 字"
    peer, tokenizer = (
        AutoModelForCausalLM.from_pretrained("exported"),
        AutoTokenizer.from_pretrained("exported"),
    )
    inputs = tokenizer(text, return_tensors="pt")
    assert inputs.input_ids[0].tolist() == [1, *(byte + 4 for byte in text.encode())]
    log_probs = peer(**inputs).logits[0, :-1].log_softmax(-1).gather(1, inputs.input_ids[0, 1:, None])[:, 0]
    torch.testing.assert_close(log_probs, lm.log_probs(text), atol=1e-3, rtol=0)
    output = tokenizer.decode(peer.generate(**inputs)[0], skip_special_tokens=True)
    assert output == text + lm.generate(text, 20, temperature=0)

    torch.testing.assert_close(blt.load("exported").log_probs(text), log_probs, atol=1e-4, rtol=0)
    commands.blt("export", "checkpoint=exported", "output=again")
    assert Path("again/model.safetensors").read_bytes() == Path("exported/model.safetensors").read_bytes()
    assert read_json("again/config.json") == read_json("exported/config.json")
    assert "Held-out bits per byte" in Path("exported/README.md").read_text()


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("monotonic", "monotonic rule.*maximum length"),
        ("space", "entropy model"),
        ("byte_lm", "not a BLT"),
        ("cross_everywhere", "exactly one cross-attention"),
        ("grouped", "grouped"),
        ("mean_pooling", "pooling"),
        ("recall", "recalls"),
    ],
)
def test_a_model_with_no_equivalent_is_refused_with_the_reason(name, reason):
    with pytest.raises(BLTError, match=reason):
        transformers_form(zoo.lm(name).model, zoo.lm(name).patcher)
