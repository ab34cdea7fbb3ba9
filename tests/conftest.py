import gc
import logging
import os
from unittest import mock

os.environ |= {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
for name in [name for name in os.environ if name.startswith(("SLURM_", "BLT_"))]:
    del os.environ[name]

# Each full collection walks all of torch, Lightning and transformers.
gc.set_threshold(50_000)

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

from blt.nn.numpy_twins import NoTwin  # noqa: E402
from tests import commands  # noqa: E402

torch.set_num_threads(1)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # An earlier command has pointed the log at its own stderr.
    logger = logging.getLogger("blt")
    logger.handlers, logger.propagate = [], True


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A folder of about 100 kB of real text."""
    folder = tmp_path_factory.mktemp("corpus")
    for index in range(100):
        (folder / f"{index}.txt").write_bytes(commands.TEXT[index * 1000 : (index + 1) * 1000])
    return folder


@pytest.fixture(scope="session")
def trained(tmp_path_factory, corpus):
    """A finished smoke run of both stages."""
    folder = tmp_path_factory.mktemp("trained")
    commands.train(
        corpus, f"run_dir={folder / 'run'}", f"cache_dir={folder / 'cache'}", "trainer.max_steps=20"
    )
    return folder / "run"


@pytest.fixture(params=["numpy", "torch"])
def library(request, monkeypatch):
    """That steps of generation run in."""
    if request.param == "torch":
        monkeypatch.setattr("blt.generation.engine.NumpyBackend", mock.Mock(side_effect=NoTwin))
    return request.param
