"""What `make gpu` needs. As a script, fetches the wheels for a machine with no network, given its Python's version."""

import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).parents[1]
WHEELS = ROOT / ".wheels"

# Images for deep learning tend to have these, in versions that suit their torch.
OF_THE_MACHINE = (
    *("torch", "triton", "lightning", "numpy", "einops", "safetensors", "tokenizers", "transformers", "peft"),
    *(
        "huggingface-hub",
        "pyarrow",
        "matplotlib",
        "cloudpickle",
        "jinja2",
        "psutil",
        "pyyaml",
        "regex",
        "rich",
        "scipy",
    ),
    *("tqdm", "pytest", "pytest-xdist", "hypothesis"),
)
# These are fetched, with what they need in turn.
AS_WHEELS = ("hydra-core", "pydantic", "filelock", "backports.zstd", "llguidance")


def fetch(python_version: str) -> None:
    pip, pins = [sys.executable, "-m", "pip"], f"--constraint={ROOT / 'constraints.txt'}"
    # Hydra's parser is published as source only.
    subprocess.run([*pip, "wheel", f"--wheel-dir={WHEELS}", "antlr4-python3-runtime==4.9.3"], check=True)
    target = [f"--python-version={python_version}", "--only-binary=:all:"]
    target += [f"--platform={name}_x86_64" for name in ("manylinux2014", "manylinux_2_28", "manylinux_2_31")]
    places = [f"--find-links={WHEELS}", f"--dest={WHEELS}"]
    subprocess.run([*pip, "download", pins, *target, *places, *AS_WHEELS], check=True)


def provide(folder: Path) -> None:
    """Installs the wheels into `folder`, and so leaves the machine's Python as it is. Exits if anything is missing."""
    if (wheels := sorted(WHEELS.glob("*.whl"))) and _missing(AS_WHEELS, [folder]):
        options = ["--quiet", "--no-index", "--no-deps", "--upgrade", f"--target={folder}"]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *wheels], check=True)
    if missing := _missing((*OF_THE_MACHINE, *AS_WHEELS), [folder, *sys.path]):
        sys.exit(
            f"This Python lacks {', '.join(missing)}. Install what is missing, or run `make gpu-wheels` on a "
            f"machine with a network and copy .wheels here. That brings {', '.join(AS_WHEELS)}."
        )


def _missing(names: tuple[str, ...], path: list[Path | str]) -> list[str]:
    return [name for name in names if not any(distributions(name=name, path=list(map(str, path))))]


if __name__ == "__main__":
    fetch(sys.argv[1])
