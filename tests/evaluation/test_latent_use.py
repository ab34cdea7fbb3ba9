import math
from collections import Counter
from copy import deepcopy

import pytest

import blt
from blt.evaluation.latent_use import latent_use
from tests import commands, zoo
from tests.commands import read_json

TEXTS = [zoo.PROSE[:40], b"a", zoo.PROSE[50:90]]


def use_of(lm, batch_bytes=8192):
    return latent_use(lm, lambda: map(blt.Document, TEXTS), batch_bytes)


@pytest.mark.parametrize("name", ["global", "hnet", "megabyte", "hnet_two_stages"])
def test_each_byte_counts_where_its_patch_puts_it(name):
    lm, nats, sizes = zoo.lm(name), Counter(), Counter()
    for text in TEXTS:
        places = [(place, len(patch)) for patch in lm.patches(text) for place in range(1, len(patch) + 1)]
        for own, value in zip(places, lm.log_probs(text).tolist(), strict=True):
            for key in zip(
                ("by_position", "by_patch_length"),
                (str(each) if each < 12 else "12+" for each in own),
                strict=True,
            ):
                nats[key], sizes[key] = nats[key] - value, sizes[key] + 1
    found, apart = (
        {(view, key): each for view, bins in use_of(lm, size).items() for key, each in bins.items()}
        for size in (8192, 1)
    )
    assert {key: each["bytes"] for key, each in found.items()} == sizes
    for key, each in found.items():
        assert each["bpb"] == pytest.approx(nats[key] / sizes[key] / math.log(2), abs=1e-4)
        assert each == pytest.approx(apart[key], abs=1e-4)
    assert any(abs(each["bpb"] - each["bpb_without"]) > 1e-3 for each in found.values())


def test_a_latent_model_that_is_not_read_gains_nothing():
    lm = deepcopy(zoo.lm("no_cross"))
    lm.model.decoder.patch_projection.weight.data.zero_()
    assert all(each["bpb"] == each["bpb_without"] for each in use_of(lm)["by_position"].values())
    with pytest.raises(blt.BLTError, match="no latent layer"):
        use_of(zoo.lm("byte_lm"))


def test_the_command_shows_it(trained, capsys):
    commands.blt("eval", f"checkpoint={trained}", "latent_use=true", "max_bytes=2048", "output=result.json")
    result = read_json("result.json")
    (views,) = result["latent_use"].values()
    for bins in views.values():
        assert sum(each["bytes"] * each["bpb"] for each in bins.values()) == pytest.approx(
            result["bytes"] * result["bpb"]
        )
    assert "without the latent model" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["global", "hnet"])
def test_on_a_gpu(name):
    expected, found = use_of(zoo.lm(name)), use_of(deepcopy(zoo.lm(name)).to("cuda"))
    for view, bins in expected.items():
        assert found[view] == {key: pytest.approx(each, abs=1e-3) for key, each in bins.items()}
