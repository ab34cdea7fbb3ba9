"""Peak memory of loading a model of over 2 GB, in each layout, over the size of its weights. Linux only."""

import tempfile
from pathlib import Path

import harness

import blt
from blt.formats.export import write_transformers
from blt.models.build import initialised


def write(folder):
    config = harness.blt_config(1024, rows=700_000)
    lm = blt.LanguageModel(initialised(config, seed=0), harness.entropy_patcher(1024, 1.0))
    lm.save(folder / "ours")
    (folder / "transformers").mkdir()
    write_transformers(folder / "transformers", lm.model, lm.patcher)


def main():
    arguments, results = harness.parser(__doc__).parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        harness.in_new_process(write, Path(folder))
        for layout in ("ours", "transformers"):
            size = Path(folder, layout, "model.safetensors").stat().st_size
            seconds, memory = harness.in_new_process(blt.load, Path(folder, layout))
            results[layout] = {"gb": size / 1e9, "seconds": seconds, "memory_over_weights": memory / size}
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
