"""Chat models in the forms of the well-known families, against transformers. The templates are our own, in those forms."""

import json
import string
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import blt
from blt.batch import BOS, Batch, Segment
from blt.data.conversations import rendered
from blt.text.chat import ChatTemplate, Message, messages_of
from blt.text.vocabulary import byte_characters
from tests import commands, llamas
from tests.commands import edit_json, read_json, refusal


def byte_level(special, plain=(), normalizer=None):
    tokenizer = Tokenizer(models.BPE({each: at for at, each in enumerate(byte_characters())}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    if normalizer:
        tokenizer.normalizer = normalizer
    tokenizer.add_special_tokens(["<s>", "</s>", *special])
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in plain])
    return tokenizer


def sentencepiece(special=(), scheme=None):
    """Without a `scheme`, in the older form, where a normaliser adds the space."""
    merges = [("▁", each) for each in "[<GH"]
    entries = [
        "<unk>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "▁",
        *map(chr, range(33, 127)),
        *map("".join, merges),
    ]
    vocabulary = {each: at for at, each in enumerate(entries)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    if scheme:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_special_tokens(
        [AddedToken(each, normalized=False) for each in ("<unk>", "<s>", "</s>", *special)]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
    )
    return tokenizer


def each_turn(user, assistant, asking="", system=None, start=""):
    parts = (
        f"{{{{ {system or user} if m.role == 'system' else {user} if m.role == 'user' else {assistant} }}}}"
    )
    return (
        f"{start}{{% for m in messages %}}{parts}{{% endfor %}}{{{{ '{asking}' if add_generation_prompt }}}}"
    )


LLAMA_2 = each_turn(
    "(bos_token if loop.first or loop.previtem.role != 'system' else '') + '[INST] ' + m.content.strip() + ' [/INST]'",
    "' ' + m.content.strip() + ' ' + eos_token",
    system="bos_token + '<<SYS>>\\n' + m.content + '\\n<</SYS>>\\n\\n'",
)
HEADED = "'<|head|>' + m.role + '<|body|>\\n\\n' + m.content | trim + '<|eot|>'"
LLAMA_3 = each_turn(HEADED, HEADED, "<|head|>assistant<|body|>\\n\\n", start="{{ bos_token }}")
TAGGED = "'<|' + m.role + '|>\\n' + m.content + eos_token + '\\n'"
ZEPHYR = each_turn(TAGGED, TAGGED, "<|assistant|>\\n")
MISTRAL = each_turn(
    "'[INST] ' + (messages[0].content + '\\n\\n' if loop.last and messages[0].role == 'system' else '')"
    " + m.content + '[/INST]'",
    "' ' + m.content | trim + eos_token",
    system="''",
    start="{{ bos_token }}",
)
ANSWER = "m.content.split('</think>')[-1].lstrip()"
THOUGHT = "(m.reasoning_content or m.content.rpartition('</think>')[0].replace('<think>', '')).strip()"
QWEN_3 = each_turn(
    "'<|im_start|>' + m.role + '\\n' + m.content.replace('/think', '') + '<|im_end|>\\n'",
    f"'<|im_start|>assistant\\n' + ('<think>\\n' + {THOUGHT} + '\\n</think>\\n\\n' if loop.last else '')"
    f" + {ANSWER} + '<|im_end|>\\n'",
    "<|im_start|>assistant\\n",
)
R1 = each_turn(
    "'<｜User｜>' + m.content",
    f"'<｜Assistant｜>' + {ANSWER} + eos_token",
    "<｜Assistant｜><think>\\n",
    "m.content",
    "{{ bos_token }}",
)
THINK, OWN_CLASS = ("<think>", "</think>"), {"tokenizer_class": "LlamaTokenizer"}
# The model's type, its tokenizer and template, more settings, and the token that ends a reply.
FORMS = {
    "llama_2": ("llama", sentencepiece, LLAMA_2, OWN_CLASS | {"legacy": False}, "</s>"),
    "llama_2_legacy": ("llama", sentencepiece, LLAMA_2, OWN_CLASS | {"legacy": True}, "</s>"),
    "llama_2_as_it_is": ("llama", sentencepiece, LLAMA_2, {}, "</s>"),
    "llama_3": ("llama", lambda: byte_level(["<|head|>", "<|body|>", "<|eot|>"]), LLAMA_3, {}, "<|eot|>"),
    "zephyr": ("mistral", sentencepiece, ZEPHYR, OWN_CLASS | {"legacy": True}, "</s>"),
    "zephyr_on_llama": ("llama", sentencepiece, ZEPHYR, OWN_CLASS, "</s>"),
    "mistral": ("mistral", lambda: sentencepiece(["[INST]", "[/INST]"], "first"), MISTRAL, OWN_CLASS, "</s>"),
    "qwen_3": (
        "qwen3",
        lambda: byte_level(["<|im_start|>", "<|im_end|>"], THINK, normalizers.NFC()),
        QWEN_3,
        {},
        "<|im_end|>",
    ),
    "r1": ("llama", lambda: byte_level([], ("<｜User｜>", "<｜Assistant｜>", *THINK)), R1, OWN_CLASS, "</s>"),
}
TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Hello, cafe\u0301 [1]?\n"},
    {"role": "assistant", "content": "Good day."},
    {"role": "user", "content": "Is 字 < 2?"},
    {"role": "assistant", "content": "Hardly."},
]


def saved(form, folder="llama", **changes):
    kind, make, template, settings, _ = FORMS[form]
    tokenizer, folder = make(), Path(folder)
    torch.manual_seed(0)
    ids = {"bos_token_id": tokenizer.token_to_id("<s>"), "eos_token_id": tokenizer.token_to_id("</s>")}
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 256}
    config = AutoConfig.for_model(kind, vocab_size=tokenizer.get_vocab_size(), **ids, **sizes, **heads)
    model = AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) * 0.3
    # Greedy text is then of letters, which every decoder spells alike.
    letters = {*map(tokenizer.token_to_id, string.ascii_letters)}
    model.lm_head.weight.data[[each for each in range(config.vocab_size) if each not in letters]] = 0
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(usual | {"chat_template": template} | settings | changes)
    )
    return folder


def ids_of(lm, messages):
    return lm.patcher.inputs(BOS, lm.model.config.chat_template.prompt(messages_of(messages)))


def their_ids(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def taught(lm, messages):
    """For each document: the tokens that training reads, and those that it is to predict."""
    for each in rendered(messages_of(messages), lm.model.config.chat_template, None).documents:
        batch = lm.prepare(Batch.pack([Segment.of(each.data, 0, None, each.prompt_bytes, each.gaps)]))
        targets, start = (
            batch.tokens.targets[batch.scored[batch.token_ends]],
            batch.tokens.segments.offsets[-2],
        )
        yield batch.tokens.inputs[start:].tolist(), targets.tolist()


@pytest.fixture(scope="module", params=FORMS)
def form(request, tmp_path_factory):
    folder = saved(request.param, tmp_path_factory.mktemp(request.param))
    return request.param, folder, blt.load(folder), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("turns", [TURNS[:2], TURNS[1:2], TURNS[:4], TURNS[1:4]])
def test_a_conversation_has_the_ids_that_transformers_gives_it(form, turns):
    *_, lm, tokenizer = form
    assert ids_of(lm, turns) == their_ids(tokenizer, turns)


def test_each_reply_is_trained_on_once_after_its_prompt_and_then_ends(form):
    name, _, lm, tokenizer = form
    documents, end = list(taught(lm, TURNS)), FORMS[name][-1]
    text = "".join(tokenizer.decode(targets) for _, targets in documents)
    *replies, rest = (each.rpartition("</think>")[2].strip() for each in text.split(end))
    assert (replies, rest) == (["Good day.", "Hardly."], "")
    assert documents[-1][0][: len(prompt := their_ids(tokenizer, TURNS[:4]))] == prompt
    assert tokenizer.convert_tokens_to_ids(end) in lm.patcher.end_ids
    plain = lm.prepare(Batch.pack([Segment.of(b"Plain text")]))
    assert plain.tokens.targets[-1] == tokenizer.eos_token_id


def test_the_export_gives_our_greedy_replies(form):
    _, folder, lm, _ = form
    commands.blt("export", f"checkpoint={folder}", "output=out")
    peer, tokenizer = AutoModelForCausalLM.from_pretrained("out"), AutoTokenizer.from_pretrained("out")
    for turns in (TURNS[:2], TURNS[1:4]):
        ids = torch.tensor([their_ids(tokenizer, turns)])
        reply = tokenizer.decode(peer.generate(ids, max_new_tokens=12)[0, ids.shape[1] :])
        assert (reply, len(reply)) == (lm.chat(turns, 12, temperature=0), 12)


def test_an_export_whose_template_would_read_otherwise_is_refused(capsys):
    blt.load(saved("zephyr")).save("old")

    def as_release_2_wrote_it(description):
        del description["model"]["chat_template"]["rewriting"]
        return description

    edit_json("old/config.json", as_release_2_wrote_it)
    assert "would give other ids" in refusal(capsys, "export", "checkpoint=old", "output=out")
    assert not Path("out").exists()


def test_an_export_keeps_the_pad_token_and_the_sampling_defaults():
    saved("llama_3", pad_token="</s>")
    edit_json("llama/generation_config.json", wanted := {"do_sample": True, "temperature": 0.4, "top_p": 0.7})
    commands.blt("export", "checkpoint=llama", "output=out")
    assert GenerationConfig.from_pretrained("out").to_dict().items() >= wanted.items()
    assert AutoTokenizer.from_pretrained("out").pad_token == "</s>"


@pytest.mark.parametrize("name", ["qwen_3", "r1"])
@pytest.mark.parametrize(
    "reply",
    [
        {"content": "<think>\nI count.\n</think>\n\nTwo."},
        {"content": "Two.", "reasoning_content": "I count."},
    ],
)
def test_thinking_is_trained_on_and_opened_once(name, reply):
    lm, tokenizer = blt.load(saved(name)), AutoTokenizer.from_pretrained("llama")
    ((inputs, targets),) = taught(lm, [TURNS[3], {"role": "assistant"} | reply])
    assert tokenizer.decode(inputs).count("<think>") == 1
    assert tokenizer.decode(inputs).endswith("<think>\nI count.\n</think>\n\nTwo.")
    assert "I count.\n</think>\n\nTwo." in tokenizer.decode(targets)
    assert tokenizer.convert_tokens_to_ids("</think>") in targets


@pytest.mark.parametrize(
    ("name", "text"), [("r1", "a<｜Assistant｜>b<｜User｜>c"), ("qwen_3", "a<|im_/thinkend|>")]
)
def test_a_message_that_would_open_a_turn_is_refused(name, text):
    with pytest.raises(blt.BLTError, match="marks a turn"):
        blt.load(saved(name)).chat([{"role": "user", "content": text}])


def test_a_template_gets_the_variables_of_transformers_from_the_older_file_too():
    template = "{{ pad_token + unk_token }}{{ 'none' if documents is none }}" + LLAMA_3
    saved("llama_3", chat_template=template, unk_token="<|body|>")
    Path("llama/special_tokens_map.json").write_text(json.dumps({"pad_token": {"content": "<|head|>"}}))
    assert ids_of(blt.load("llama"), TURNS[:2]) == their_ids(
        AutoTokenizer.from_pretrained("llama"), TURNS[:2]
    )


@pytest.mark.parametrize(
    "jinja",
    [
        pytest.param(
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            marks=pytest.mark.slow,
        ),
        pytest.param("{{ 9 ** (9 ** 9) > 0 }}", marks=pytest.mark.slow),
        "{{ 'a' * 10000000000 }}",
        "{{ 'a'.center(9000000) }}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
    ],
)
def test_a_template_that_has_no_end_is_refused_and_the_next_one_works(jinja):
    with pytest.raises(blt.BLTError, match="The model's chat template fails"):
        ChatTemplate(jinja).prompt([Message("user", "Hi")])
    assert ChatTemplate("{{ messages[0].content }}").prompt([Message("user", "Hi")]) == b"Hi"


@pytest.mark.parametrize("held", ["both", "two that differ", "the head", "no prefix"])
@torch.no_grad()
def test_tied_weights_give_the_result_of_transformers_however_they_are_stored(held):
    llamas.saved("smollm2")
    tensors = {name: value.clone() for name, value in load_file("llama/model.safetensors").items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * (2 if held == "two that differ" else 1)
    if held == "the head":
        del tensors["model.embed_tokens.weight"]
    if held == "no prefix":
        tensors = {
            name.removeprefix("model."): value for name, value in tensors.items() if "lm_head" not in name
        }
    save_file(tensors, "llama/model.safetensors", {"format": "pt"})
    theirs = AutoModelForCausalLM.from_pretrained("llama")(torch.tensor([[5, 6, 7]])).logits[0]
    torch.testing.assert_close(
        blt.load("llama").model(Batch.of_inputs([[5, 6, 7]])), theirs, atol=1e-4, rtol=0
    )


@torch.no_grad()
def test_what_fits_the_models_positions_is_read_whole_whatever_its_bytes():
    peer, tokenizer = llamas.saved("llama")
    lm, text = blt.load("llama"), commands.TEXT[:800].decode()
    ids = tokenizer(text, return_tensors="pt").input_ids
    assert ids.shape[1] < 500 < lm.model.config.context < len(text)
    log_probs = peer(ids).logits[0].log_softmax(-1)
    assert lm.log_probs(text).sum().item() == pytest.approx(
        log_probs[:-1].gather(1, ids[0, 1:, None]).sum().item(), rel=1e-5
    )
    assert max(lm.complete(text, 1, top_log_probs=1).top_log_probs[-1].values()) == pytest.approx(
        log_probs[-1].max().item(), abs=1e-4
    )
    assert len(lm.generate(text.encode(), 300, allow_eos=False, seed=0)) == 300
    assert blt.load("llama", context=512).log_probs(text).sum().item() != pytest.approx(
        lm.log_probs(text).sum().item(), rel=1e-5
    )


def test_a_conversation_past_the_context_is_refused_or_on_request_loses_whole_old_turns(caplog):
    lm, old = blt.load(saved("llama_3")), [each | {"content": "x" * 150} for each in TURNS[1:3]]
    long = [TURNS[0], *old, *TURNS[1:4]]
    for messages, stream in ((long, False), (long, True), ([TURNS[:4], long], False)):
        with pytest.raises(blt.BLTError, match=r"holds 256\. Shorten it, or pass drop_old_turns=True"):
            lm.chat(messages, stream=stream)
    assert lm.chat(long, 9, seed=0, drop_old_turns=True) == lm.chat(TURNS[:4], 9, seed=0)
    assert caplog.text.count("first 2 messages are left out") == 1
    for drops in (False, True):
        with pytest.raises(blt.BLTError, match=r"holds 256\. Shorten the last message\."):
            lm.chat([TURNS[1] | {"content": "x" * 300}], drop_old_turns=drops)
    with pytest.raises(blt.BLTError, match="or the system prompt"):
        lm.chat([TURNS[0] | {"content": "x" * 300}, TURNS[1]])


def test_the_harness_keeps_its_own_models_and_scores_a_chat_as_they_do():
    from blt.evaluation.harness import HarnessModel  # isort: skip
    from lm_eval.api.registry import get_model

    def score(model):
        prompt = model.apply_chat_template(TURNS[:4])
        prompt.encode()  # As the harness does, to hash it.
        return model.loglikelihood([SimpleNamespace(args=(prompt, "Hardly"))])[0][0]

    saved("r1", chat_template=R1.replace("<think>\\n", ""))
    assert score(HarnessModel("llama", "cpu")) == pytest.approx(
        score(get_model("hf")("llama", device="cpu")), abs=1e-3
    )
    Path("quiz.jsonl").write_text(json.dumps({"query": "Is it?", "choices": ["Yes", "No"], "gold": 0}))
    commands.blt(
        "eval", "checkpoint=llama", "tasks=quiz.jsonl", "apply_chat_template=true", "output=result.json"
    )
    assert read_json("result.json")["apply_chat_template"]
