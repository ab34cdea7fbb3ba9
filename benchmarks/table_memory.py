"""The peak memory of each of four ranks against one process's, with 2 GB of hash tables. It needs 16 GB."""

import tempfile
from functools import partial

import harness

import blt

WIDTH, TABLES = 32, 6
ROWS = 2 * 10**9 // (4 * WIDTH * TABLES)


def peak_above_idle(keys: list[str]) -> int:
    """From the start of a run through its last checkpoint and its model folder."""
    idle = harness.resident_bytes("VmRSS")
    blt.train(*keys)
    return harness.resident_bytes("VmHWM") - idle


def highest_peak(ranks: int, *keys: str) -> int:
    common = ["experiment=smoke", "stage=blt", "patcher=space", f"model.ngrams.rows={ROWS}"]
    common += ["trainer.accelerator=cpu", "trainer.max_steps=3", "trainer.progress_bar=false"]
    with tempfile.TemporaryDirectory() as folder:
        return max(
            harness.on_ranks(partial(peak_above_idle, [*common, *keys, f"run_dir={folder}/run"]), ranks)
        )


def main() -> None:
    arguments, results = harness.parser(__doc__).parse_args(), {}
    for name, every in (("saving_at_the_end", 10), ("saving_in_the_background", 2)):
        keys = (f"trainer.checkpoint_every={every}", f"data.path={arguments.data or 'null'}")
        one = highest_peak(1, *keys)
        results[name] = {"one_process_gb": one / 1e9} | {
            f"{strategy}_rank_over_one_process": highest_peak(4, *keys, f"trainer={strategy}") / one
            for strategy in ("fsdp", "ddp")
        }
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
