"""A plain torch loop, with no Lightning.

python examples/torch_loop.py TEXT_FILE NEW_FOLDER
"""

import random
import sys
from pathlib import Path

import torch

import blt


def main(text_file: str, folder: str, steps: int = 200) -> None:
    text, rng = Path(text_file).read_bytes(), random.Random(0)
    lm = blt.build("model=blt_micro", "patcher=space")
    optimizer = torch.optim.AdamW(lm.model.parameters(), lr=5e-3, fused=True)
    for step in range(1, steps + 1):
        starts = [rng.randrange(len(text)) for _ in range(4)]
        loss = lm.loss([text[start : start + 256] for start in starts])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0:
            print(f"step {step}: {loss.item():.2f} nats per byte")
    lm.save(folder)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2])
