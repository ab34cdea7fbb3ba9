"""How long a checkpoint holds training up when it is written in the background, against waiting for it."""

import statistics
import tempfile
from functools import partial
from pathlib import Path

import harness

import blt
from blt.training.checkpoints import Checkpoints, Progress
from blt.training.config import OptimizerConfig
from blt.training.optimizer import Optimizer

REPEATS = 5


def main() -> None:
    arguments = harness.parser(__doc__).parse_args()
    preset = "blt_base" if arguments.device.type == "cuda" else "blt_small"
    model = blt.build(f"model={preset}", "patcher=space").model.to(arguments.device)
    optimizer, held = Optimizer(model, OptimizerConfig(lr=1e-3)), {False: [], True: []}
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = Checkpoints(Path(folder, "checkpoints"), model, optimizer, keep=1)
        checkpoints.expect_background_saves()
        checkpoints.writer.wait()  # In a run, the steps before the first save give it the time.
        for step in range(2 * (REPEATS + 1)):
            in_background = bool(step % 2)
            save = partial(checkpoints.save, Progress(step), in_background)
            held[in_background].append(harness.seconds(save, arguments.device))
            checkpoints.writer.wait()
        size = sum(file.stat().st_size for file in Path(folder).rglob("*.distcp"))
    waiting = statistics.median(held[False][1:])
    results = {
        "model": preset,
        "checkpoint_gb": size / 1e9,
        "seconds_waiting": waiting,
        "first_in_background_over_waiting": held[True][0] / waiting,
        "later_in_background_over_waiting": statistics.median(held[True][1:]) / waiting,
    }
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
