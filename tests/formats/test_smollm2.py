"""SmolLM2 from the hub, against transformers."""

import inspect
import textwrap

import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM, AutoTokenizer

import blt
from tests import commands, zoo
from tests.hub import skipped_if_refused
from tests.serving.test_server import official, serving

pytestmark = pytest.mark.slow

BASE = "HuggingFaceTB/SmolLM2-135M"
INSTRUCT = f"{BASE}-Instruct"


@pytest.fixture(autouse=True)
def _online(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)


def ours_and_theirs(name):
    with skipped_if_refused(name):
        lm, peer = blt.load(name), AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return lm, peer, AutoTokenizer.from_pretrained(name)


@torch.no_grad()
def test_its_logits_equal_those_of_transformers():
    lm, peer, tokenizer = ours_and_theirs(BASE)
    text = (
        "The ferry left at 5:45, before dawn,\n\n  and nobody on the quay could say when 字 would return.\n"
    )
    text += inspect.getsource(textwrap.TextWrapper._wrap_chunks)[:2000]  # Rounding grows with the length.
    ours = lm.model.run(lm.prepare(zoo.packed(text.encode()))).logits[1:]
    torch.testing.assert_close(
        ours, peer(**tokenizer(text, return_tensors="pt")).logits[0], atol=1e-4, rtol=0
    )


def test_the_instruct_model_gives_the_greedy_replies_of_transformers(capsys):
    lm, peer, tokenizer = ours_and_theirs(INSTRUCT)
    messages = []
    with serving(lm) as http:
        for question in ("What is the capital of France?", "And that of Japan?"):
            messages.append({"role": "user", "content": question})
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            new = peer.generate(**inputs, max_new_tokens=200, do_sample=False)[0, inputs.input_ids.shape[1] :]
            assert new[-1] == tokenizer.eos_token_id
            chunks = official(http).chat.completions.create(
                model="blt", messages=messages, temperature=0, stream=True
            )
            messages.append({"role": "assistant", "content": tokenizer.decode(new[:-1])})
            assert "".join(each.choices[0].delta.content for each in chunks) == messages[-1]["content"]
    commands.blt("chat", f"checkpoint={INSTRUCT}", "temperature=0", f"prompt={messages[0]['content']}")
    assert capsys.readouterr().out == messages[1]["content"] + "\n"


def test_converted_it_keeps_its_score_and_its_chat_and_finishes_a_cut_word():
    with skipped_if_refused(INSTRUCT):
        teacher = blt.load(INSTRUCT)
    commands.blt("convert", f"checkpoint={INSTRUCT}", "output=bytes")
    lm, text = blt.load("bytes"), inspect.getsource(textwrap.TextWrapper._wrap_chunks)[:1500] + "Привет, 字."
    assert lm.log_probs(text).mean().item() == pytest.approx(teacher.log_probs(text).mean().item(), abs=1e-3)
    assert lm.generate("The capital of Fra", 4, temperature=0) == "nce "
    assert teacher.generate("The capital of Fra", 4, temperature=0) != "nce "
    with serving(lm) as http:
        reply = official(http).chat.completions.create(
            model="blt",
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
        )
    assert ("Paris" in reply.choices[0].message.content, reply.choices[0].finish_reason) == (True, "stop")
