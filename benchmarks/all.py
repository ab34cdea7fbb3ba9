"""Runs every benchmark that needs no download or trained model, one after another, and prints one table."""

import subprocess
import sys
import tempfile
from pathlib import Path

import harness

from blt.config.schema import flatten
from blt.io.console import print_table
from blt.io.files import read_json, write_json

ON_ANY_DEVICE = ("train_step", "generate", "engine", "training", "adapters", "saving", "simulated_cluster")
ON_THE_CPU = ("step_rates", "patchers", "stores", "loading", "kills", "traffic", "table_memory")
ON_THE_CPU += ("serving_under_strain", "reporting", "fast_paths", "peers")
ON_A_GPU = ("entropy_precision", "utilisation")


def main():
    arguments, results = harness.parser(__doc__).parse_args(), {}
    options = [f"--device={arguments.device}", *([f"--data={arguments.data}"] if arguments.data else [])]
    with tempfile.TemporaryDirectory() as folder:
        for name in ON_ANY_DEVICE + (ON_THE_CPU if arguments.device.type == "cpu" else ON_A_GPU):
            print(f"Running {name}", file=sys.stderr)
            script, output = Path(__file__).with_name(f"{name}.py"), Path(folder, "result.json")
            subprocess.run(
                [sys.executable, script, *options, f"--output={output}"],
                check=True,
                stdout=subprocess.DEVNULL,
            )
            results[name] = read_json(output)
    print_table(("measure", "value"), flatten(results))
    if arguments.output:
        write_json(arguments.output, results)


if __name__ == "__main__":
    main()
