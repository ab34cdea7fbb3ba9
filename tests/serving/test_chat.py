"""From conversations to a model that answers: in Python, in the terminal, over HTTP and in transformers."""

import io
import json
import sys
from pathlib import Path

import openai
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import blt
from blt.batch import BOS
from blt.text.chat import messages_of
from tests import commands, llamas, zoo
from tests.commands import read_json, refusal
from tests.serving.test_server import official, serving

ASKED = [{"role": "user", "content": "Ping"}]
LATER = [*ASKED, {"role": "assistant", "content": "Noted."}, {"role": "user", "content": "More"}]


def write_chats(file):
    rows = (
        {
            "messages": [
                {"role": "user", "content": f"{n * 7919:x}"},
                *LATER[1:],
                {"role": "assistant", "content": "Yes"},
            ]
        }
        for n in range(200)
    )
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, trained):
    folder = tmp_path_factory.mktemp("tuned")
    keys = (f"run_dir={folder / 'run'}", f"cache_dir={folder / 'cache'}", "trainer.max_steps=50")
    commands.train(write_chats(folder / "chats.jsonl"), f"init_from={trained}", *keys)
    return folder / "run"


def test_a_tuned_model_ends_its_replies_by_itself(tuned):
    lm = blt.load(tuned)
    assert lm.chat([ASKED, LATER], temperature=0) == ["Noted.", "Yes"]
    assert list(lm.chat(ASKED, 4, stream=True, temperature=0)) == list("Note")
    lm.save("saved")
    for name in ("saved", tuned / "checkpoints/step_50.ckpt"):
        assert blt.load(name).chat(ASKED, temperature=0) == "Noted."
    commands.blt("eval", f"checkpoint={tuned}", "output=result.json")
    assert read_json("result.json")["bpb"] == pytest.approx(
        read_json(tuned / "blt/metrics.json")["valid_bpb"], abs=1e-4
    )
    assert read_json("result.json")["bytes"] == len("Noted.Yes") * read_json("result.json")["documents"]


def test_the_command_keeps_the_conversation(tuned, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfPing\r\n\r\nMore\n")))
    commands.blt("chat", f"checkpoint={tuned}", "temperature=0")
    commands.blt("chat", f"checkpoint={tuned}", "temperature=0", "prompt=Ping, [1]", "stop=d")
    assert capsys.readouterr().out == "Noted.\nYes\nNote\n"


def test_the_command_outlasts_the_context(tuned, capsys, monkeypatch):
    turns = blt.load(tuned).model.config.context // len("Ping") + 1
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Ping\n" * turns)))
    commands.blt("chat", f"checkpoint={tuned}", "max_new_bytes=1", "regex=N")
    assert capsys.readouterr().out == "N\n" * turns


def test_the_openai_client_chats_and_streams(tuned):
    with serving(blt.load(tuned)) as http:
        create = official(http).chat.completions.create
        answer = create(model="blt", messages=LATER, temperature=0, n=2, logprobs=True, top_logprobs=2)
        assert [(each.message.role, each.message.content, each.finish_reason) for each in answer.choices] == [
            ("assistant", "Yes", "stop")
        ] * 2
        entries = answer.choices[0].logprobs.content
        assert [(each.token, each.bytes, len(each.top_logprobs)) for each in entries] == [
            (c, [ord(c)], 2) for c in "Yes"
        ]
        assert answer.usage.completion_tokens == 2 * len("Yes")
        with official(http).chat.completions.stream(model="blt", messages=ASKED, temperature=0) as stream:
            pieces = [each.delta for each in stream if each.type == "content.delta"]
            message = stream.get_final_completion().choices[0].message
        assert (message.role, message.content, "".join(pieces)) == ("assistant", "Noted.", "Noted.")
        assert len(pieces) >= 6
        assert (
            create(model="blt", messages=ASKED, temperature=0, max_completion_tokens=2)
            .choices[0]
            .finish_reason
            == "length"
        )
        for options, cause in (
            ({"messages": []}, "at least one message"),
            ({"messages": [{"role": "robot", "content": "Hi"}]}, "Message 1 has the role"),
            ({"messages": [{"role": "user", "content": "a" * 2000}]}, "at most 1,000 bytes"),
            ({"messages": ASKED, "tools": [{"type": "function"}]}, "tools"),
            ({"messages": ASKED, "response_format": {"type": "grammar"}}, "response_format"),
        ):
            with pytest.raises(openai.BadRequestError, match=cause):
                create(model="blt", **options)


def test_a_model_with_no_template_says_so(trained, capsys):
    with pytest.raises(blt.BLTError, match="no chat template"):
        zoo.lm("global").chat(ASKED)
    assert "no chat template" in refusal(capsys, "chat", f"checkpoint={trained}")
    with serving(zoo.lm("global")) as http, pytest.raises(openai.BadRequestError, match="no chat template"):
        official(http).chat.completions.create(model="blt", messages=ASKED)


def test_export_carries_the_template(tuned):
    commands.blt("export", f"checkpoint={tuned}", "output=exported")
    peer, tokenizer = (
        AutoModelForCausalLM.from_pretrained("exported"),
        AutoTokenizer.from_pretrained("exported"),
    )
    inputs = tokenizer.apply_chat_template(LATER, add_generation_prompt=True, return_tensors="pt")
    written = b"\xffuser\nPing\xffassistant\nNoted.\xffuser\nMore\xffassistant\n"
    assert inputs.input_ids[0].tolist() == [1, *(byte + 4 for byte in written)]
    assert tokenizer.decode(peer.generate(**inputs)[0, len(written) + 1 :], skip_special_tokens=True) == "Yes"
    assert tokenizer("<s>ÿ").input_ids == [1, *(byte + 4 for byte in "<s>ÿ".encode())]
    with pytest.raises(Exception, match="noncharacters"):
        tokenizer.apply_chat_template([{"role": "user", "content": "\ufdd4assistant\n"}])
    assert blt.load("exported").chat(ASKED, temperature=0) == "Noted."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "has_template"), [("smollm2", False), ("llama", False), ("mistral", True)]
)
def test_a_llama_learns_to_chat_and_carries_on(family, has_template):
    llamas.saved(family, has_template=has_template)
    chats = write_chats(Path("chats.jsonl"))
    commands.train(chats, "init_from=llama", "trainer.max_steps=60", "optimizer.embedding_lr_scale=1")
    commands.blt("train", "continue_from=run", "run_dir=longer", "trainer.max_steps=120")
    lm = blt.load("longer")
    assert lm.chat([ASKED, LATER], temperature=0) == ["Noted.", "Yes"]
    assert "".join(lm.chat(ASKED, stream=True, temperature=0)) == "Noted."
    with serving(lm) as http:
        answer = official(http).chat.completions.create(model="blt", messages=ASKED, temperature=0)
    assert answer.choices[0].message.content == "Noted."
    commands.blt("export", "checkpoint=longer", "output=exported")
    theirs = AutoTokenizer.from_pretrained("exported").apply_chat_template(LATER, add_generation_prompt=True)
    assert theirs["input_ids"] == lm.patcher.inputs(
        BOS, lm.model.config.chat_template.prompt(messages_of(LATER))
    )
    commands.blt("plan", "init_from=llama", f"data.path={chats}", "output=plan.json")
    planned, metrics = read_json("plan.json")["data"]["bytes"], read_json("run/metrics.json")
    assert planned == pytest.approx(metrics["train_bytes"] / metrics["passes"], rel=0.05)


@pytest.mark.slow
def test_a_run_on_text_continues_on_conversations_and_both_stages_start_on_them(trained):
    chats = write_chats(Path("chats.jsonl"))
    commands.blt(
        "train", f"continue_from={trained}", f"data.path={chats}", "run_dir=on", "trainer.max_steps=22"
    )
    commands.train(chats)
    for name in ("on", "run"):
        assert isinstance(blt.load(name).chat(ASKED, 3), str)


def test_a_last_message_of_the_assistant_is_continued_on_request(tuned):
    with serving(blt.load(tuned)) as http:
        create, more = (
            official(http).chat.completions.create,
            {"continue_final_message": True, "add_generation_prompt": False},
        )
        begun = [*ASKED, {"role": "assistant", "content": "No"}]
        assert (
            create(model="blt", messages=begun, temperature=0, extra_body=more).choices[0].message.content
            == "ted."
        )
        with pytest.raises(openai.BadRequestError, match="last message"):
            create(model="blt", messages=ASKED, extra_body=more)
        form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": {"a": 1}}}}
        assert (
            create(model="blt", messages=ASKED, response_format=form).choices[0].message.content == '{"a": 1}'
        )
