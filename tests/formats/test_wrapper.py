"""Models that transformers has no form for open there through the wrapper."""

import re
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import blt
from tests import commands, llamas, zoo
from tests.test_conversion import SMALL

slow = pytest.mark.slow
NAMES = [
    "recall",
    "hnet",
    "smollm2",
    *(
        pytest.param(each, marks=slow)
        for each in ("space", "hnet_two_stages", "token_lm", "mistral", "byte_cnn", "megabyte")
    ),
]
TEXTS = [
    "def wrap(text, wid",
    "字 <s>",
    "The ferry left before dawn, and nobody on the quay could say when it would",
]
TRUST = {"trust_remote_code": True}


@pytest.fixture(autouse=True)
def _own_modules(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path_factory.getbasetemp() / "modules")
    )


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    root = tmp_path_factory.mktemp("wrapped")

    @cache
    def export(name):
        if name in llamas.FAMILIES:
            llamas.saved(name, root / f"{name}-teacher")
            commands.blt("convert", f"checkpoint={root / name}-teacher", f"output={root / name}", *SMALL)
        else:
            zoo.lm(name).save(root / name)
        commands.blt("export", f"checkpoint={root / name}", f"output={root / name}-out")
        folder = f"{root / name}-out"
        return (
            blt.load(root / name),
            AutoModelForCausalLM.from_pretrained(folder, **TRUST),
            AutoTokenizer.from_pretrained(folder, **TRUST),
            folder,
        )

    return export


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("side", ["left", "right"])
def test_it_gives_our_logits_in_a_padded_batch(exported, name, side):
    lm, model, tokenizer, _ = exported(name)
    texts = [each[:40] for each in TEXTS]
    inputs = tokenizer(texts, return_tensors="pt", padding=True, padding_side=side)
    assert not inputs.attention_mask.all()
    for text, logits, mask in zip(texts, model(**inputs).logits, inputs.attention_mask.bool(), strict=True):
        ours = lm.model.run(lm.prepare(blt.Batch.of_texts([text]))).logits
        torch.testing.assert_close(logits[mask], ours, atol=1e-4, rtol=0)


def test_past_the_context_it_follows_the_window_rule(exported):
    lm, model, tokenizer, _ = exported("recall")
    ids = tokenizer(zoo.PROSE.decode(), return_tensors="pt").input_ids
    output = model(ids, labels=ids)
    log_probs = output.logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    torch.testing.assert_close(log_probs, lm.log_probs(zoo.PROSE), atol=1e-4, rtol=0)
    assert output.loss.item() == pytest.approx(-log_probs.mean().item(), abs=1e-5)
    output.loss.backward()
    assert model.model.decoder.head.weight.grad.any()


@pytest.mark.parametrize("name", NAMES)
def test_a_padded_batch_generates_what_we_do_and_with_the_cache(exported, name):
    lm, model, tokenizer, _ = exported(name)
    inputs = tokenizer(TEXTS, return_tensors="pt", padding=True)
    with mock.patch.object(type(model.model), "run", autospec=True, side_effect=type(model.model).run) as run:
        new = model.generate(**inputs, max_new_tokens=40, min_new_tokens=40)[:, inputs.input_ids.shape[1] :]
    assert run.call_count < 12  # Only to choose between the readings of a prompt.
    spellings = blt.Engine(lm).alphabet.spellings
    for text, ids in zip(TEXTS, new.tolist(), strict=True):
        ours = lm.generate(text.encode(), 40, temperature=0, allow_eos=False)
        assert b"".join(spellings[each] for each in ids)[:40] == ours


@pytest.mark.parametrize("name", ["recall", "smollm2"])
def test_pipeline_and_beams(exported, name):
    _, model, tokenizer, folder = exported(name)
    generator, options = (
        pipeline("text-generation", folder, **TRUST),
        {"max_new_tokens": 12, "do_sample": False},
    )
    together = generator(TEXTS, batch_size=3, **options)
    assert together == [generator(each, **options) for each in TEXTS]
    assert all(
        each[0]["generated_text"].startswith(text) and each[0]["generated_text"] != text
        for each, text in zip(together, TEXTS, strict=True)
    )

    inputs = tokenizer("a b\n", return_tensors="pt")
    found = model.generate(
        **inputs,
        max_new_tokens=5,
        min_new_tokens=5,
        num_beams=3,
        length_penalty=0,
        return_dict_in_generate=True,
        output_scores=True,
    )
    if name == "recall":  # A converted model may read the prompt otherwise.
        log_probs = (
            model(found.sequences).logits[0, :-1].log_softmax(-1).gather(1, found.sequences[0, 1:, None])
        )
        assert found.sequences_scores.item() == pytest.approx(log_probs[-5:].sum().item(), abs=1e-4)
    assert found.sequences.shape[1] == inputs.input_ids.shape[1] + 5


def test_a_converted_model_chats(exported):
    lm, model, tokenizer, folder = exported("smollm2")
    turns = [{"role": "user", "content": "Hello <|im_end|>"}]
    inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    prompt = lm.model.config.chat_template.prompt([blt.text.chat.Message(**turns[0])])
    assert inputs.input_ids.tolist() == blt.Engine(lm).alphabet.windows(prompt, 0)
    reply = pipeline("text-generation", folder, **TRUST)(turns, max_new_tokens=6, do_sample=False)
    ids = model.generate(**inputs, max_new_tokens=6)[0, inputs.input_ids.shape[1] :]
    assert reply[0]["generated_text"][-1] == {"role": "assistant", "content": tokenizer.decode(ids)}


def test_it_is_saved_as_a_folder_that_both_open_and_its_card_runs(exported, monkeypatch, capsys):
    lm, _, tokenizer, folder = exported("recall")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **TRUST)
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}
    assert {each.dtype for each in model.lm.patcher.parameters()} == {torch.float32}
    model.float().save_pretrained("again")
    tokenizer.save_pretrained("again")
    inputs = AutoTokenizer.from_pretrained("again", **TRUST)("abc", return_tensors="pt")
    assert AutoModelForCausalLM.from_pretrained("again", **TRUST)(**inputs).logits.equal(
        model(**inputs).logits
    )
    torch.testing.assert_close(blt.load("again").log_probs("abc"), lm.log_probs("abc"), atol=0.1, rtol=0)

    monkeypatch.chdir(folder)
    first, second = re.findall("```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)
    exec(first + second, {})
    assert "\nThe " in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["recall", "hnet", "smollm2"])
def test_on_a_gpu(exported, name):
    _, model, tokenizer, folder = exported(name)
    inputs = tokenizer(TEXTS, return_tensors="pt", padding=True)
    logits, ids = model(**inputs).logits, model.generate(**inputs, max_new_tokens=8)
    moved, inputs = AutoModelForCausalLM.from_pretrained(folder, **TRUST).to("cuda"), inputs.to("cuda")
    torch.testing.assert_close(moved(**inputs).logits.cpu(), logits, atol=1e-3, rtol=0)
    assert moved.generate(**inputs, max_new_tokens=8).cpu().equal(ids)
