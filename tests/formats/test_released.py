import json
import shutil
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file, save_file

import blt
from blt import BLTError
from blt.formats.export import transformers_form
from blt.formats.foreign_names import naming
from blt.formats.load import open_model
from blt.models.build import initialised
from tests import commands, zoo
from tests.commands import FIXTURES, read_json

RELEASED = FIXTURES / "released-format"


def copy(layout):
    return Path(shutil.copytree(RELEASED / layout, "copy"))


def edit(file, dotted, value):
    data = node = read_json(file)
    *path, key = dotted.split(".")
    for part in path:
        node = node[part]
    node[key] = value
    file.write_text(json.dumps(data))


def older():
    folder = copy("meta")
    torch.save({"model": load_file(folder / "model.safetensors")}, folder / "consolidated.pth")
    (folder / "train_args.json").rename(folder / "params.json")
    for name in ("config.json", "model.safetensors"):
        (folder / name).unlink()
    return folder


def sharded():
    folder = copy("transformers")
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()
    return folder


@pytest.mark.parametrize(
    "make", [lambda: RELEASED / "meta", lambda: RELEASED / "transformers", older, sharded]
)
def test_every_layout_gives_what_metas_code_gives(make, monkeypatch):
    monkeypatch.setattr("blt.formats.weights._VALUES_A_MAPPING", 3000)
    lm = blt.load(make())
    for line in (RELEASED / "expected.jsonl").read_text().splitlines():
        case = json.loads(line)
        assert [len(patch) for patch in lm.patches(case["text"])] == case["patch_lengths"]
        assert lm.log_probs(case["text"]).tolist() == pytest.approx(case["log_probs"], abs=1e-4)
        assert lm.generate(case["text"], len(case["greedy"]), temperature=0) == case["greedy"]


def test_a_projection_grouped_queries_and_cross_attention_after_every_encoder_layer():
    folder, shape = (
        copy("meta"),
        {"dim_global": 96, "n_kv_heads_global": 2, "n_kv_heads": 1, "n_layers_local_encoder": 2},
    )
    for key, value in (shape | {"cross_attn_all_layers_encoder": True}).items():
        edit(folder / "config.json", f"args.{key}", value)

    def local():
        return zoo.stack(2, 32, 4, kv_heads=1, window=16)

    ngrams, cross = zoo.NgramConfig(rows=101, average=False), zoo.cross(encoder="all", residual_scale=2.0)
    config = zoo.BLTConfig(
        context=1024,
        encoder=local(),
        decoder=local(),
        latent=zoo.stack(2, 96, 4, kv_heads=2),
        ngrams=ngrams,
        **cross,
    )
    model, tensors = initialised(config, 0), {}
    for name, value in model.state_dict().items():
        pieces = naming(model, "meta")(name)
        parts = value.split([piece.rows or len(value) for piece in pieces])
        tensors |= {piece.name: part.clone() for piece, part in zip(pieces, parts, strict=True)}
    assert tensors["global_transformer.token_embedding_projection.weight"].shape == (96, 64)
    assert tensors["global_transformer.layers.1.attention.wk.weight"].shape == (48, 96)
    assert tensors["local_encoder.layers.1.attention.wv.weight"].shape == (8, 32)
    assert tensors["local_encoder.cross_attn_layers.1.wk.weight"].shape == (32, 32)
    save_file(tensors, folder / "model.safetensors")
    loaded = blt.load(folder)
    assert loaded.log_probs(zoo.PROSE).equal(blt.LanguageModel(model, loaded.patcher).log_probs(zoo.PROSE))


def test_the_entropy_model_loads_alone_and_a_dtype_moves_no_boundary():
    alone, half = blt.load(RELEASED / "meta" / "entropy_model"), blt.load(RELEASED / "meta", dtype="bfloat16")
    torch.testing.assert_close(alone.model.state_dict(), half.patcher.source.state_dict(), atol=0, rtol=0)
    assert {weight.dtype for weight in half.model.parameters()} == {torch.bfloat16}
    full = blt.load(RELEASED / "meta")
    torch.testing.assert_close(half.log_probs(zoo.PROSE), full.log_probs(zoo.PROSE), atol=0.3, rtol=0)
    assert len(half.generate(b"The", 9, allow_eos=False)) == 9


@pytest.mark.parametrize(
    ("layout", "key"),
    [("meta", "args.max_seqlen"), ("transformers", "global_config.max_position_embeddings")],
)
def test_attention_stays_within_the_patches_that_a_released_model_was_trained_on(layout, key):
    edit(copy(layout) / "config.json", key, 8)
    limited, unlimited = blt.load("copy"), blt.load(RELEASED / layout)
    assert (limited.model.config.latent.window, unlimited.model.config.latent.window) == (8, None)
    within = len(b"".join(limited.patches(zoo.PROSE)[:7]))
    ours, theirs = limited.log_probs(zoo.PROSE), unlimited.log_probs(zoo.PROSE)
    torch.testing.assert_close(ours[:within], theirs[:within])
    assert not ours.allclose(theirs, atol=1e-3)
    with pytest.raises(blt.BLTError, match=r"sees 8 patches.* context=8"):
        transformers_form(limited.model, limited.patcher)
    commands.blt("export", "checkpoint=copy", "context=8", "output=short")
    assert blt.load("short").model.config.context == 8


def test_windows_that_the_config_leaves_out_are_512():
    folder = copy("transformers")
    config = read_json(folder / "config.json")
    del config["local_attention_window_len"], config["patcher_config"]["sliding_window"]
    (folder / "config.json").write_text(json.dumps(config))
    stored = open_model(folder)
    assert stored.config.decoder.window == stored.patcher[0].source.config.window == 512


@pytest.mark.parametrize(
    ("layout", "file", "key", "value"),
    [
        ("meta", "train_args.json", "data.patcher_args.monotonicity", True),
        ("meta", "train_args.json", "data.patcher_args.threshold_add", 0.3),
        ("meta", "config.json", "args.cross_attn_window_decoder", 4),
        ("meta", "config.json", "args.dim_local_encoder", None),
        ("transformers", "config.json", "global_config.hidden_act", "gelu"),
        ("transformers", "config.json", "model_type", "gpt2"),
    ],
)
def test_a_setting_that_we_cannot_honour_is_refused_by_name(layout, file, key, value):
    edit(copy(layout) / file, key, value)
    with pytest.raises(BLTError, match=key):
        blt.load("copy")


class Payload:
    def __reduce__(self):
        return Path("ran").touch, ()


def test_a_pickle_runs_no_code():
    torch.save({"model": Payload()}, copy("meta") / "entropy_model" / "consolidated.pth")
    with pytest.raises(BLTError, match="could run code"):
        blt.load("copy")
    assert not Path("ran").exists()


def test_a_hub_id_is_downloaded_and_a_gated_one_says_how_to_get_access(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: RELEASED / "meta")
    assert blt.load("facebook/blt-1b").patches("A") == [b"A"]
    gated = GatedRepoError("403", response=mock.MagicMock())
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=gated))
    with pytest.raises(BLTError, match=r"Ask for access at https://huggingface\.co/facebook/blt-1b"):
        blt.load("facebook/blt-1b")
    with pytest.raises(BLTError, match="No such model"):
        blt.load("outputs/typo")
