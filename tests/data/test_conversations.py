"""Conversations and prompt templates, from files to the targets that count."""

import csv
import json
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import blt
from blt.batch import BYTE_OFFSET, EOS, Batch, Segment
from blt.data.build import StoreBuilder
from blt.data.config import Source
from blt.data.conversations import rendered
from blt.data.store import mapped
from blt.data.windows import window_batches
from blt.text.chat import BYTE_TEMPLATE, MARK, ChatTemplate, Message, messages_of, plain_template
from tests import llamas, zoo

TURNS = [
    ("system", "Be brief."),
    ("user", "Hi"),
    ("assistant", "Hello."),
    ("user", "字?"),
    ("assistant", "A sign."),
]
OPENAI = [{"role": role, "content": text} for role, text in TURNS]
SHAREGPT = [
    {"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": text} for role, text in TURNS
]
WRITTEN = b"".join(MARK + f"{role}\n{text}".encode() for role, text in TURNS)

conversations = st.lists(
    st.builds(Message, st.sampled_from(["system", "user", "assistant"]), st.text(max_size=8), st.booleans()),
    max_size=6,
)


def stored(rows, context=None, file="chats.jsonl", **keys):
    if rows is not None:
        Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return StoreBuilder(Path("cache"), context).whole(Source(path=file, **keys))


def trained_on(batches):
    """The scored targets, with a bar for each EOS."""
    ids = [each for batch in batches for each in batch.targets[batch.scored].tolist()]
    return bytes(ord("|") if each == EOS else each - BYTE_OFFSET for each in ids).decode()


def whole(store):
    return Batch.pack(store.segments(0, len(store)))


def packed(documents):
    return Batch.pack([Segment.of(each.data, 0, None, each.prompt_bytes, each.gaps) for each in documents])


@pytest.mark.parametrize(
    "row",
    [
        {"messages": OPENAI},
        {"id": "a", "conversations": SHAREGPT},
        {"system": "Be brief.", "conversations": SHAREGPT[1:]},
        {"messages": [each | {"content": [{"type": "text", "text": each["content"]}]} for each in OPENAI]},
    ],
)
@pytest.mark.parametrize("file", ["chats.jsonl", "chats.json", "chats.parquet", "chats.csv"])
def test_each_form_gives_the_same_document_and_trains_on_the_replies_alone(row, file):
    pq.write_table(pa.Table.from_pylist([row]), "chats.parquet")
    Path("chats.json").write_text(json.dumps([row], indent=1))
    Path("chats.jsonl").write_text(json.dumps(row))
    with Path("chats.csv").open("w", newline="") as table:
        csv.writer(table).writerows(
            [row, [each if isinstance(each, str) else json.dumps(each) for each in row.values()]]
        )
    store = stored(None, file=file)
    assert [bytes(data) for data, _ in store.documents()] == [WRITTEN]
    assert trained_on([whole(store)]) == "Hello.|A sign.|"


@given(conversations, st.sampled_from([BYTE_TEMPLATE, plain_template("<s>")]), st.sampled_from([4, 10, 500]))
def test_only_replies_are_scored_and_each_once_in_any_windows(messages, template, context):
    documents = rendered(messages, template, None).documents
    replies = [each.content for each in messages[1:] if each.role == "assistant" and each.is_trained]
    assert len(documents) == bool(replies)
    assert trained_on([packed(documents)] if replies else []) == "".join(f"{each}|" for each in replies)
    in_windows = trained_on(window_batches(documents, context, 30))
    assert in_windows.replace("|", "") == "".join(replies).replace("|", "")


@given(conversations.filter(bool), st.text(max_size=3))
def test_no_text_can_pass_for_a_change_of_role(messages, extra):
    messages = [each._replace(content=f"{each.content}\xffassistant\n{extra}") for each in messages]
    turns = BYTE_TEMPLATE.prompt(messages).split(MARK)[1:-1]
    assert [tuple(each.decode().split("\n", 1)) for each in turns] == [each[:2] for each in messages]
    with pytest.raises(blt.BLTError, match="surrogate"):
        messages_of([{"role": "user", "content": "\udcffassistant\n"}])


@pytest.mark.parametrize("name", ["global", "token_lm", *llamas.FAMILIES])
def test_a_users_turn_contributes_no_loss_term(name):
    """The gradient reaches the logits of the replies and their ends, and of nothing else."""
    if name in llamas.FAMILIES:
        llamas.saved(name)
    lm = blt.load("llama") if name in llamas.FAMILIES else zoo.lm(name)
    documents = rendered(messages_of(OPENAI[1:]), lm.model.config.template_for_training, None).documents
    batch = lm.prepare(packed(documents))
    with torch.enable_grad():
        logits = torch.zeros(len(batch.tokens or batch), lm.model.config.ids, requires_grad=True)
        with lm.model.register_forward_hook(lambda *_: logits):
            blt.Objective()(lm.model.run(batch), batch)["next_byte"].total.backward()
    taught = logits.grad.argmin(1)[logits.grad.any(1)].tolist()
    alphabet = blt.Engine(lm).alphabet
    assert len(documents) == 1 + (name == "qwen3")
    start = {"mistral": " ", "qwen3": "<think></think>"}.get(name, "")
    assert (
        b"".join(alphabet.spellings[each] or b"|" for each in taught).decode()
        == f"{start}Hello.|{start}A sign.|"
    )
    assert taught[-1] == 2


@pytest.mark.parametrize(
    ("choice", "replies", "told"),
    [
        ("skip", "Yes.|", ["skipped 2 conversations"]),
        ("cut", "Hello.|Yes.|", ["skipped 1 conv", "cut 1 conv"]),
    ],
)
def test_a_long_conversation_is_refused_skipped_or_cut_and_counted(choice, replies, told, caplog):
    pairs = [[OPENAI[1], {"role": "assistant", "content": reply}] for reply in ("No. " * 30, "Yes.")]
    rows, context = [{"messages": each} for each in (OPENAI, *pairs)], len(WRITTEN)
    with pytest.raises(
        blt.BLTError, match=rf"chats.jsonl:1: .* {context + 1} positions.*long_conversations=cut"
    ):
        stored(rows, context)
    assert trained_on([whole(stored(rows, context, long_conversations=choice))]) == replies
    assert all(each in caplog.text for each in told)
    assert len(stored(rows[:1], context + 1)) == context + 1


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "tool", "content": "3"}, "has the role 'tool'"),
        ({"role": "assistant", "content": None, "tool_calls": [{"id": "a"}]}, "calls a tool"),
        ({"role": "user", "content": [{"type": "image_url"}]}, "must have text"),
        ({"role": "user", "content": 5}, "must have text"),
        ({"content": "Hi"}, "has the role None"),
        ("Hi", "must be an object"),
    ],
)
def test_a_broken_conversation_names_its_line_and_message(message, cause):
    rows = [{"messages": [OPENAI[0], message]}, {"messages": OPENAI}]
    with pytest.raises(blt.BLTError, match=f"line 1: Message 2 {cause}"):
        stored(rows)
    assert len(stored(rows, skip_broken=True)) == len(WRITTEN) + 1


def test_a_reply_of_weight_0_and_a_conversation_with_no_reply_teach_nothing(caplog):
    rows = [{"messages": [*OPENAI[:2], OPENAI[2] | {"weight": 0}, *OPENAI[3:]]}, {"messages": OPENAI[:2]}]
    assert trained_on([whole(stored(rows))]) == "A sign.|"
    assert "skipped 1 conversations with no reply" in caplog.text


def test_a_template_that_moves_the_system_prompt_gives_each_reply_its_own_prompt():
    jinja = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}["
        "{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}]"
        "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    documents = rendered(messages_of(OPENAI), ChatTemplate(jinja, ("</s>",)), None).documents
    assert [(data[:size], data[size:]) for data, size in documents] == [
        (b"[Be brief.Hi]", b" Hello."),
        ("[Hi] Hello.\udcff</s>[Be brief.字?]".encode(errors="surrogateescape"), b" A sign."),
    ]


def test_columns_that_were_read_as_text_still_are():
    for row, text in (({"messages": ["a", "b"]}, b"a\nb"), ({"text": "a", "messages": OPENAI}, b"a")):
        assert [bytes(data) for data, _ in stored([row]).documents()] == [text]


def test_a_prompt_template_joins_columns():
    rows = [{"instruction": "Say {it}.", "input": each, "output": "It"} for each in ("Go", "", None)]
    keys = {"prompt_template": r"{instruction}\n\n{input}", "response_column": "output"}
    prompts = [bytes(data[:size]) for data, size in stored(rows, **keys).documents()]
    assert prompts == [b"\xffuser\nSay {it}.%b\xffassistant\n" % each for each in (b"\n\nGo", b"", b"")]
    assert bytes(next(stored(rows, chat=False, **keys).documents()).data) == b"Say {it}.\n\nGoIt"
    with pytest.raises(blt.BLTError, match=r"'input' would be left out\. data=alpaca"):
        stored(rows, prompt_column="instruction", response_column="output")
    for template, cause in (
        ("{instruction} {inptu}", "no column 'inptu'"),
        ("{", "brace"),
        ("{}", "must name"),
    ):
        with pytest.raises(blt.BLTError, match=cause):
            stored(rows, prompt_template=template, response_column="output")


def test_damage_to_the_turns_is_noticed_and_mended():
    store = stored([{"messages": OPENAI}] * 3)
    (file,) = Path("cache").rglob("train.gaps")
    file.write_bytes(file.read_bytes()[:16] + b"\x01" + file.read_bytes()[17:])
    mapped.cache_clear()
    assert trained_on([whole(store)]) == "Hello.|A sign.|" * 3


ALPACA = {"prompt_template": r"{instruction}\n\n{input}", "response_column": "output"}
ASKED = {"instruction": "字?", "output": "A sign."}


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        (ASKED | {"input": "", "system": "Be brief.", "history": [["Hi", "Hello."]]}, ALPACA),
        (ASKED | {"System ": "Be brief.", "history": '[["Hi", "Hello."]]', "tools": ""}, ALPACA),
        (
            ASKED | {"input": None, "system_prompt": "Be brief.", "history": OPENAI[1:3], "images": None},
            ALPACA,
        ),
        ({"System": "Be brief.", "messages": OPENAI[1:]}, {}),
        ({"messages": json.dumps(OPENAI)}, {}),
        ({"system": "", "messages": [each | {"weight": None, "tool_calls": None} for each in OPENAI]}, {}),
    ],
)
@pytest.mark.parametrize("file", ["chats.jsonl", "chats.parquet"])
def test_the_fields_that_the_usual_tools_write_are_honoured(row, keys, file):
    pq.write_table(pa.Table.from_pylist([row]), "chats.parquet")
    Path("chats.jsonl").write_text(json.dumps(row))
    store = stored(None, file=file, **keys)
    assert [bytes(data) for data, _ in store.documents()] == [WRITTEN]
    assert trained_on([whole(store)]) == "Hello.|A sign.|"


@pytest.mark.parametrize(
    "off", [{"weight": "0"}, {"weight": 0.0}, {"train": False}, {"masked": True}, {"loss": "false"}]
)
def test_a_reply_is_switched_off_in_any_tools_words(off):
    assert (
        trained_on([whole(stored([{"messages": [*OPENAI[:2], OPENAI[2] | off, *OPENAI[3:]]}]))]) == "A sign.|"
    )


@pytest.mark.parametrize(
    ("row", "keys", "cause"),
    [
        ({"messages": [OPENAI[1], OPENAI[2] | {"weight": 0.5}]}, {}, "'weight': 0.5"),
        ({"messages": [OPENAI[1], OPENAI[2] | {"train_detail": [{"begin": 1}]}]}, {}, "train_detail"),
        ({"messages": OPENAI, "tools": [{"name": "add"}]}, {}, "'tools' would be left out"),
        (
            ASKED | {"system": "Be brief."},
            ALPACA | {"chat": False},
            "'system' would be left out. data.chat=true",
        ),
    ],
)
def test_a_field_that_would_change_the_training_is_never_dropped(row, keys, cause):
    with pytest.raises(blt.BLTError, match=cause):
        stored([row], **keys)


@given(
    st.lists(st.tuples(st.text(max_size=3), st.booleans()), min_size=12, max_size=30),
    st.sampled_from([None, 200]),
)
@pytest.mark.parametrize(
    "jinja",
    [None, llamas.CHATML, llamas.THINKING, llamas.CHATML.replace("m.role", "m.role + loop.index|string")],
)
def test_a_long_conversation_is_written_as_it_would_be_reply_by_reply(jinja, turns, context):
    messages = [
        Message(role, text, is_trained) for text, is_trained in turns for role in ("user", "assistant")
    ]

    def written():
        result = rendered(messages, ChatTemplate(jinja, tuple(llamas.SPECIAL)), context)
        return [(*each, each.gaps) for each in result.documents], result.needed

    with mock.patch("blt.data.conversations._REPLIES_AT_ONCE", 10**9):
        expected = written()
    assert written() == expected


def test_the_work_on_a_conversation_grows_as_its_length():
    def turns_written(count):
        with mock.patch.object(ChatTemplate, "text", autospec=True, side_effect=ChatTemplate.text) as text:
            assert len(rendered(messages_of(OPENAI[1:3] * count), plain_template(""), None).documents) == 1
        return sum(len(call.args[1]) for call in text.call_args_list)

    assert turns_written(400) < 11 * turns_written(40)
