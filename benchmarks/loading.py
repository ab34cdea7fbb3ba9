"""Peak memory of loading a model of over 2 GB, in each layout, over the size of its weights. Linux only.

With `--int8 model=blt_1b`, that of loading such a model in int8 and generating with it.
"""

import tempfile
from pathlib import Path

import engine
import harness
import torch

import blt
from blt.compose import compose
from blt.formats.export import write_transformers
from blt.models.build import initialised
from blt.patching.fixed import SpaceConfig, SpacePatcher
from blt.training.resolve import stages_of


def write(folder):
    config = harness.blt_config(1024, rows=700_000)
    lm = blt.LanguageModel(initialised(config, seed=0), harness.entropy_patcher(1024, 1.0))
    lm.save(folder / "ours")
    (folder / "transformers").mkdir()
    write_transformers(folder / "transformers", lm.model, lm.patcher)


def by_layout(folder: Path) -> dict[str, object]:
    harness.in_new_process(write, folder)
    results: dict[str, object] = {}
    for layout in ("ours", "transformers"):
        size = (folder / layout / "model.safetensors").stat().st_size
        seconds, memory = harness.in_new_process(blt.load, folder / layout)
        results[layout] = {"gb": size / 1e9, "seconds": seconds, "memory_over_weights": memory / size}
    return results


def write_preset(folder: Path, key: str) -> None:
    """In bf16, since fp32 may not fit this machine."""
    config = stages_of(compose("train", [key]))[-1].model
    model, patcher = engine.random_model(config, harness.CPU, torch.bfloat16), SpacePatcher(SpaceConfig())
    blt.LanguageModel(model, patcher).save(folder)


def generate_in_int8(folder: Path, prompt: bytes) -> None:
    assert len(blt.load(folder, dtype="int8").generate(prompt, 64, **engine.SAMPLED)) == 64


def in_int8(folder: Path, key: str, prompt: bytes) -> dict[str, object]:
    harness.in_new_process(write_preset, folder, key)
    seconds, memory = harness.in_new_process(generate_in_int8, folder, prompt)
    return {"seconds": seconds, "peak_gb": (memory + harness.resident_bytes("VmRSS")) / 1e9}


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--int8", metavar="KEY", help="a preset, such as model=blt_1b")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.int8:
            results = in_int8(Path(folder, "model"), arguments.int8, harness.text(arguments.data, 1024))
        else:
            results = by_layout(Path(folder))
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
