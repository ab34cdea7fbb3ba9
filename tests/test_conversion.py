"""`blt convert`, on small random Llamas and on token models of ours."""

import itertools
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import blt
from blt.batch import Segment
from blt.data.transforms import Noise
from blt.generation import engine
from blt.inference.chat_prompts import why_too_long
from blt.models.converted.trie import ENDS_PATCH, SYMBOLS, flags_of
from blt.text.chat import messages_of
from tests import commands, llamas, zoo
from tests.commands import TEXT, logged, read_json, refusal, start, stop_at, training, wait, weights

SMALL = ("model.encoder.width=16", "model.encoder.heads=2", "model.ngrams.rows=97", "model.decoder.window=9")
TEACHERS = [*llamas.FAMILIES, "token_lm", "token_ngrams"]
QUICK_TEACHERS = ("smollm2", "mistral", "token_ngrams")
SOME_SLOW = [
    each if each in QUICK_TEACHERS else pytest.param(each, marks=pytest.mark.slow) for each in TEACHERS
]
TURNS = [{"role": "user", "content": "def wrap(text)"}]
TRAIN = (
    "experiment=convert",
    "model.context=128",
    "trainer.batch_bytes=512",
    "trainer.valid_bytes=512",
    "stage=blt",
)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    """The teacher is beside each."""
    root = tmp_path_factory.mktemp("converted")

    def folder(name):
        if not (root / name).exists():
            if name in llamas.FAMILIES:
                llamas.saved(name, root / f"{name}-teacher")
            else:
                zoo.lm(name).save(root / f"{name}-teacher")
            commands.blt("convert", f"checkpoint={root / name}-teacher", f"output={root / name}", *SMALL)
        return root / name

    return folder


def awake(folder, pairs=False):
    """As if it had trained: no layer is at zero, and on request common pairs of tokens share a patch."""
    lm, generator = blt.load(folder), torch.Generator().manual_seed(0)
    for name, weight in lm.model.named_parameters():
        if not name.startswith("latent") and not weight.any():
            weight.data.normal_(0, 0.1, generator=generator)
    if pairs:
        sample = blt.Batch.of_texts([TEXT[:4000]])
        lm.patcher.config = lm.patcher.config.with_patch_size(
            1.3 * len(sample) / int(lm.patcher(sample).sum())
        )
        lm.patcher.fit(sample)
        lm.model.decoder.head.weight.data[1025] += 3  # So that it also generates such patches.
    return lm


def symbol_log_probs(lm, symbols):
    return -lm.model.run(blt.Batch.pack([Segment(torch.tensor(symbols).numpy())])).losses.detach()


@pytest.mark.parametrize("name", SOME_SLOW)
def test_each_token_starts_with_the_teachers_probability_among_those_with_bytes(folder_of, name):
    lm, teacher = blt.load(folder_of(name)), blt.load(f"{folder_of(name)}-teacher")
    vocabulary, spelt = teacher.patcher, {*teacher.patcher.specials.values(), *teacher.patcher.end_ids}
    has_bytes = torch.tensor([bool(text) or each in spelt for each, text in enumerate(vocabulary.spellings)])
    for text in (TEXT[:45], b"x", b" two words"):
        batch = teacher.prepare(blt.Batch.of_texts([text]))
        chances = teacher.model.run(batch).logits.detach().softmax(1) * has_bytes
        # Tokens that are spelt alike are one to a byte model, and so are all ends.
        kinds = [
            -1 if each in vocabulary.end_ids else vocabulary.spellings[each] or each
            for each in range(len(has_bytes))
        ]
        is_alike = torch.tensor(
            [[kind == kinds[target] for kind in kinds] for target in batch.tokens.targets.tolist()]
        )
        expected = ((chances * is_alike).sum(1) / chances.sum(1)).log().sum()
        found = -lm.model.run(lm.prepare(blt.Batch.of_texts([text]))).losses.sum()
        assert found.item() == pytest.approx(expected.item(), abs=0.01)
        assert lm.patches(text) == teacher.patches(text)


@pytest.mark.parametrize(("name", "pairs"), [("smollm2", False), ("mistral", True), ("token_ngrams", False)])
@settings(max_examples=10)
@given(texts=st.lists(st.binary(max_size=30) | st.text(max_size=12).map(str.encode), min_size=1, max_size=3))
@example(texts=[bytes(range(256)), b"\xff\xffbare", b"\xff<|im_end|>a", b"a" * 600, b""])
def test_any_bytes_are_scored_and_cut_and_alone_as_in_a_batch(folder_of, name, pairs, texts):
    lm = awake(folder_of(name), pairs)
    for text, values, states in zip(texts, lm.log_probs(texts), lm.states(texts), strict=True):
        assert values.isfinite().all()
        torch.testing.assert_close(values, lm.log_probs(text), atol=2e-4, rtol=0)
        assert b"".join(lm.patches(text)) == text
        assert len(states.bytes) == len(values) == len(lm.entropies(text)) == len(text)


@pytest.mark.parametrize(("name", "pairs"), [("smollm2", False), ("mistral", True)])
def test_the_probabilities_of_all_texts_of_a_length_sum_to_at_most_one(folder_of, name, pairs):
    lm = awake(folder_of(name), pairs)
    ones = sum(each.double().sum().exp() for each in lm.log_probs([bytes([byte]) for byte in range(256)]))
    letters = [bytes(each) for each in itertools.product(b" etaions\n\xff", repeat=3)]
    assert 0 < ones <= 1
    assert 0 < sum(each.double().sum().exp() for each in lm.log_probs(letters)) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smollm2", "mistral"])
def test_so_do_those_of_all_pairs_of_bytes(folder_of, name):
    texts = [bytes(each) for each in itertools.product(range(256), repeat=2)]
    assert 0 < sum(each.double().sum().exp() for each in awake(folder_of(name)).log_probs(texts)) <= 1


@pytest.mark.parametrize("pairs", [False, True])
def test_a_symbol_changes_no_prediction_before_it_and_the_next_sum_to_one(folder_of, pairs):
    lm = awake(folder_of("smollm2"), pairs)
    symbols = lm.patcher.inputs(1, TEXT[:60])
    logits = lm.model.run(blt.Batch.of_inputs([symbols])).logits.detach()
    for place in (1, 7, 33):
        for other in (4 + 65, 4 + 256 + 66, SYMBOLS - 1):
            changed = lm.model.run(
                blt.Batch.of_inputs([[*symbols[:place], other, *symbols[place + 1 :]]])
            ).logits
            torch.testing.assert_close(changed[:place], logits[:place], atol=1e-4, rtol=0)
            assert not changed[place:].allclose(logits[place:], atol=1e-3)


@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.parametrize("name", SOME_SLOW)
def test_cached_steps_equal_the_full_pass_and_a_request_gives_what_it_gives_alone(
    folder_of, name, pairs, library, monkeypatch
):
    lm = awake(folder_of(name), pairs)
    lm.model.config = lm.model.config.with_context(48)
    prompts, options = [TEXT[20:][:size] for size in (0, 1, 5, 23, 47, 100)], {"seed": 0, "allow_eos": False}
    assert lm.generates_with_cache()
    cached = lm.complete(prompts, 40, log_probs=True, **options)
    assert (
        lm.generate(prompts[3], 40, **options)
        == lm.generate(prompts[3], 40, draft=3, **options)
        == cached[3].text
    )
    monkeypatch.setattr(blt.LanguageModel, "generates_with_cache", lambda _: False)
    for ours, plain in zip(cached, lm.complete(prompts, 40, log_probs=True, **options), strict=True):
        assert ours.text == plain.text
        assert ours.log_probs == pytest.approx(plain.log_probs, abs=2e-4)


def test_numpy_steps_it_and_the_teacher_runs_once_per_patch(folder_of):
    steps = blt.Engine(blt.load(folder_of("smollm2")), 1)
    steps.submit(b"", 200, seed=0, allow_eos=False)
    for _ in range(60):
        steps.step()
    (request,) = steps._running
    assert steps._decoding.xp.__name__ == "numpy"
    assert steps.latent_passes == (flags_of(torch.tensor(request.window.ids[1:-1])) == ENDS_PATCH).sum() < 59


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fixed_shapes_and_other_devices_give_the_same_text(folder_of, device, monkeypatch):
    lm, prompts = awake(folder_of("smollm2"), pairs=True), [b"", TEXT[:30]]
    expected = lm.generate(prompts, 30, temperature=0, allow_eos=False)
    assert lm.to(device).generate(prompts, 30, temperature=0, allow_eos=False) == expected
    monkeypatch.setattr(torch, "compile", lambda step, **_: step)
    steps = engine.Engine(lm, 3, compile=True, cuda_graphs=device == "cuda")
    results = [steps.submit(each, 30, temperature=0, allow_eos=False) for each in prompts]
    steps.run()
    assert [each.text for each in results] == expected
    assert len(lm.to(torch.bfloat16).generate(b"a", 20, allow_eos=False)) == 20


def test_a_prompt_that_ends_inside_a_token_goes_on_with_that_token(folder_of):
    lm = blt.load(folder_of("smollm2"))
    token = max(lm.patcher.teacher.spellings, key=lambda text: len(text) * text.strip().isalpha())
    wanted, head = lm.patcher.teacher.spellings.index(token), lm.model.latent.head
    lm.model.latent.head = torch.nn.Linear(48, 448).requires_grad_(False)
    lm.model.latent.head.weight.copy_(head.weight)
    lm.model.latent.head.bias.zero_()[wanted] = 15
    for cut, temperature in itertools.product(range(1, len(token)), (0, 0.5)):
        assert (
            lm.generate(b"x =" + token[:cut], len(token) - cut, temperature=temperature, seed=0)
            == token[cut:]
        )


@pytest.mark.slow
def test_readings_are_chosen_by_their_probabilities(folder_of):
    lm, prompt = blt.load(folder_of("smollm2")), b"self.s"
    readings = lm.patcher.readings(1, prompt)
    expected = torch.stack([symbol_log_probs(lm, each).sum() for each in readings]).softmax(0)
    steps = blt.Engine(lm, 300)
    for variant in range(300):
        steps.submit(prompt, 5, seed=0, variant=variant, allow_eos=False)
    steps.step()
    chosen = [request.window.ids[:-1] for request in steps._running]
    assert expected.max() < 0.95
    assert [chosen.count(each) / 300 for each in readings] == pytest.approx(expected.tolist(), abs=0.08)


def test_choices_that_share_their_question_score_as_they_do_alone(folder_of):
    lm = awake(folder_of("smollm2"), pairs=True)
    documents = [blt.Document(TEXT[:90] + TEXT[at:][:9], 90) for at in (90, 200, 300, 90)]
    for document, (values, _) in zip(documents, lm.score(documents), strict=True):
        batch = lm.prepare(blt.Batch.pack([Segment.of(document.data, stop=99, scored_from=90)]))
        torch.testing.assert_close(values, -lm.model.run(batch).losses[90:].detach(), atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", [each for each in SOME_SLOW if "token_" not in str(each)])
def test_in_a_chat_the_teacher_reads_the_ids_that_it_would_alone(folder_of, name):
    lm, teacher = blt.load(folder_of(name)), blt.load(f"{folder_of(name)}-teacher")
    prompt = teacher.model.config.chat_template.prompt(messages_of(TURNS))
    (symbols,) = torch.tensor(lm.patcher.readings(1, prompt))
    tokens = lm.model.trie.walk(symbols, torch.arange(len(symbols)) == 0).tokens[
        flags_of(symbols) == ENDS_PATCH
    ]
    assert tokens[int(symbols[0] == 3) :].tolist() == teacher.patcher.inputs(1, prompt)
    assert isinstance(lm.chat(TURNS, 10, seed=0), str)


def test_every_weight_gets_a_gradient(folder_of):
    lm = awake(folder_of("token_ngrams"))
    lm.loss(TEXT[:100]).backward()
    assert [
        name for name, each in lm.model.named_parameters() if each.grad is None or not each.grad.any()
    ] == []


def test_only_a_token_model_is_converted_and_no_folder_is_overwritten(folder_of, trained, capsys):
    assert "token model" in refusal(capsys, "convert", f"checkpoint={trained}", "output=new")
    assert "exists already" in refusal(
        capsys, "convert", f"checkpoint={trained}", f"output={folder_of('smollm2')}"
    )
    assert not Path("new").exists()


def arguments(corpus, folder, *overrides):
    return training(corpus, *TRAIN, f"init_from={folder}", *overrides)


@pytest.mark.slow
def test_the_teacher_runs_once_for_each_row_and_a_run_resumes_exactly(folder_of, corpus, monkeypatch, capsys):
    from blt.models.converted.model import Converted

    calls, original = [], Converted.frozen_outputs
    monkeypatch.setattr(Converted, "frozen_outputs", lambda *given: (calls.append(1), original(*given))[1])
    command = partial(
        arguments, corpus, folder_of("smollm2"), "trainer.log_every=1", "optimizer.warmup_steps=1"
    )
    commands.blt(*command("run_dir=unbroken"))
    commands.blt(*command("run_dir=live", "store_frozen=false"))
    assert len(calls) == 16
    assert logged("unbroken", "loss") == pytest.approx(logged("live", "loss"), rel=0.01)
    stored, live = (read_json(f"{each}/metrics.json") for each in ("unbroken", "live"))
    assert stored["train_flops"] < stored["total_flops"] == pytest.approx(live["total_flops"], rel=0.1)
    next(Path(".cache").rglob("*.zst")).unlink()
    with monkeypatch.context() as stopping, pytest.raises(SystemExit):  # noqa: PT012
        stop_at(2, stopping)
        commands.blt(*command())
    commands.blt(*command())
    assert (len(calls), weights("run")) == (17, weights("unbroken"))
    before, after = (blt.load(each).model for each in (folder_of("smollm2"), "run"))
    torch.testing.assert_close(after.latent.state_dict(), before.latent.state_dict(), atol=0, rtol=0)
    assert after.decoder.head.weight.any()

    damaged = next(Path(".cache").rglob("*.zst"))
    damaged.write_bytes(damaged.read_bytes()[:-9] + bytes(9))
    commands.blt(*command("run_dir=mended"))
    assert "is damaged" in capsys.readouterr().err
    assert logged("mended", "loss") == pytest.approx(logged("unbroken", "loss"), rel=0.01)


@pytest.mark.slow
def test_a_transform_that_has_been_edited_gets_no_stale_values(folder_of, corpus, monkeypatch):
    command = partial(arguments, corpus, folder_of("smollm2"), "trainer.log_every=1", "trainer.max_steps=2")
    commands.blt(*command("run_dir=before"))
    monkeypatch.setattr(Noise, "__call__", lambda _, document, rng: blt.Document(document.data.upper()))
    commands.blt(*command())
    commands.blt(*command("run_dir=live", "store_frozen=false"))
    assert logged("run", "loss") == pytest.approx(logged("live", "loss"), rel=0.01)
    assert logged("run", "loss") != pytest.approx(logged("before", "loss"), rel=0.01)


def test_the_plan_has_the_teachers_pass_and_its_store(folder_of, corpus, capsys):
    commands.blt("plan", "experiment=convert", f"init_from={folder_of('smollm2')}", f"data.path={corpus}")
    assert len(re.findall("frozen.(pass|store)", capsys.readouterr().out)) == 2
    assert "Run blt convert" in refusal(
        capsys, *arguments(corpus, f"{folder_of('smollm2')}-teacher", "stage=both")
    )


def test_it_reads_whole_what_its_teacher_does(folder_of):
    lm, teacher = blt.load(folder_of("smollm2")), blt.load(f"{folder_of('smollm2')}-teacher")
    most = teacher.model.config.positions
    fitting = b"".join(teacher.patches(TEXT[: 8 * most])[: most - 20])
    assert len(fitting) > lm.model.config.context + 100
    batch = lm.prepare(blt.Batch.pack([Segment.of(fitting, stop=len(fitting))]))
    torch.testing.assert_close(lm.log_probs(fitting), -lm.model.run(batch).losses.detach(), atol=2e-4, rtol=0)
    for text, is_refused in ((fitting, False), (2 * fitting, True)):
        assert [bool(why_too_long(each.model, each.patcher, text)) for each in (lm, teacher)] == [
            is_refused
        ] * 2
    steps = blt.Engine(lm, 1)
    result, starts = steps.submit(fitting, 150, seed=0, allow_eos=False), set()
    while steps.busy:
        steps.step()
        starts |= {each.start for each in steps._running}
    assert (len(result.text), min(starts), max(starts) > 0) == (150, 0, True)


@pytest.mark.parametrize("option", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
def test_filters_apply_to_the_readings_too(folder_of, option):
    lm = blt.load(folder_of("smollm2"))
    texts = {lm.generate("self.s", 6, seed=seed, **option) for seed in range(8)}
    assert texts == {lm.generate("self.s", 6, temperature=0)}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["optimizer.freeze=[latent]"], "store_frozen=false"),
        (["trainer=fsdp"], "whole teacher"),
        (["patcher.patch_size=1.1"], "below the teacher's tokens"),
        (["patcher=space"], "keeps its model's patcher"),
    ],
)
def test_what_cannot_work_is_refused(folder_of, corpus, capsys, keys, message):
    assert message in refusal(capsys, *arguments(corpus, folder_of("smollm2"), *keys))


@pytest.mark.slow
def test_patches_grow_to_the_size_asked_for_and_later_runs_keep_them(folder_of, corpus):
    keys = ("patcher.patch_size=2.5", "data.transforms=[]", "store_frozen=false", "optimizer.freeze=[latent]")
    commands.blt(*arguments(corpus, folder_of("smollm2"), *keys, "trainer.max_steps=30"))
    text = TEXT[:100_000]

    def cut(folder):
        """The end of each window cuts a token short, so these are long."""
        return blt.load(folder, context=8192).patches(text)

    patches, tokens = cut("run"), cut(folder_of("smollm2"))
    assert len(text) / len(tokens) < 2.2 < len(text) / len(patches) == pytest.approx(2.5, rel=0.02)
    assert {*itertools.accumulate(map(len, patches))} < {*itertools.accumulate(map(len, tokens))}
    commands.blt("train", "continue_from=run", "run_dir=longer", "trainer.max_steps=32")
    commands.blt(*arguments(corpus, "run", *keys[1:], "run_dir=tuned"))
    commands.blt("train", "--config-path=run", "--config-name=config", "run_dir=again")
    assert cut("longer") == cut("tuned") == patches
    assert weights("again") == weights("run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "strategy", "keys"),
    [
        ("smollm2", "ddp", ()),
        ("smollm2", "ddp", ("experiment=gpu/convert",)),
        ("smollm2", "fsdp", ("experiment=gpu/convert",)),
        ("qwen3", "fsdp", ("experiment=gpu/convert", "optimizer.lora_rank=2")),
        ("token_ngrams", "ddp", ("experiment=gpu/convert", "model.context=48")),
    ],
)
def test_two_ranks_equal_one(folder_of, corpus, name, strategy, keys):
    uneven = (
        "trainer.batch_bytes=384",
        "trainer.micro_batch_bytes=128",
        "trainer.log_every=1",
        "optimizer.warmup_steps=1",
    )
    command = partial(arguments, corpus, folder_of(name), *uneven, *keys)
    assert wait(start(command(f"trainer={strategy}"), 2)) == [0, 0]
    commands.blt(*command("run_dir=alone"))
    for column in ("loss", "grad_norm", "valid_bpb"):
        assert logged("run", column) == pytest.approx(logged("alone", column), rel=1e-3)
    before, after = (blt.load(each).model.state_dict() for each in (folder_of(name), "run"))
    changed = {key for key in before if not before[key].equal(after[key])}
    assert "decoder.head.weight" in changed
    assert ("latent.transformer.layers.0.qkv.weight" in changed) == bool(keys)
    assert ("latent.norm.weight" in changed) == (bool(keys) and "lora" not in keys[-1])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "keys", [(), ("experiment=gpu/convert",), ("experiment=gpu/convert", "optimizer.lora_rank=2")]
)
def test_both_recipes_train_on_a_gpu_as_on_a_cpu(folder_of, corpus, keys):
    command = partial(arguments, corpus, folder_of("smollm2"), "trainer.log_every=1", *keys)
    commands.blt(*command("trainer.accelerator=cuda"))
    commands.blt(*command("run_dir=cpu"))
    assert logged("run", "loss") == pytest.approx(logged("cpu", "loss"), rel=0.03)
