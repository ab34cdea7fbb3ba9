"""The entropy pass in bf16 against fp32: its speed at the paper's size, and the patch ends that it moves."""

import tempfile
from dataclasses import replace
from functools import partial

import harness
import torch

import blt
from blt.batch import Batch, Segment
from blt.patching.entropy_model import EntropyPass


def batch_of(text: bytes, context: int, device: torch.device) -> Batch:
    rows = [Segment.of(text[start : start + context - 1]) for start in range(0, len(text), context)]
    return Batch.pack(rows).to(device)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default="entropy_100m")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--positions", type=int, default=65_536, help="of a pass")
    arguments = parser.parse_args()
    positions = arguments.positions
    device, text = arguments.device, harness.text(arguments.data, 16 * positions)
    with tempfile.TemporaryDirectory() as folder:
        keys = ["stage=entropy_lm", f"model={arguments.model}", f"run_dir={folder}/run", "optimizer=muon"]
        keys += [f"data.path={arguments.data or 'null'}", f"trainer.accelerator={device.type}"]
        keys += [f"trainer.{key}={positions // 2}" for key in ("batch_bytes", "valid_bytes")]
        keys += [f"cache_dir={folder}/cache", "trainer.compile=false"]
        keys += [f"trainer.max_steps={arguments.steps}", "trainer.progress_bar=false"]
        run = blt.train(
            *keys, "trainer.checkpoint_every=1_000_000", f"trainer.final_valid_bytes={3 * positions}"
        )
        model, bpb = blt.load(run.folder, device=device).model, run.metrics["valid_bpb"]
    exact = EntropyPass(model)
    passes = {"fp32": exact, "bf16": replace(exact, in_bf16=True)}
    starts = range(0, len(text), positions)
    batches = [batch_of(text[start : start + positions], model.config.context, device) for start in starts]
    times = harness.race(
        {name: partial(each, batches[0]) for name, each in passes.items()}, device, repeats=5
    )
    # As they are stored.
    fp32, bf16 = (torch.cat([each(batch).half().float() for batch in batches]) for each in passes.values())
    threshold = fp32.quantile(1 - 1 / harness.PATCH_SIZE)
    results = {
        "model": arguments.model,
        "valid_bpb": bpb,
        "bytes_per_second": {name: positions / seconds for name, seconds in times.items()},
        "speed_of_bf16_over_fp32": times["fp32"] / times["bf16"],
        "share_of_patch_ends_moved": float(
            ((fp32 > threshold) != (bf16 > threshold)).sum() / (fp32 > threshold).sum()
        ),
        "patches_of_bf16_over_fp32": float((bf16 > threshold).sum() / (fp32 > threshold).sum()),
    }
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
