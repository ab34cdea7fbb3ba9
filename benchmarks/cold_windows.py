"""Bits per byte under nanoGPT's rule: windows of 256 bytes, each from a cold start."""

import math
from pathlib import Path

import harness
import torch

import blt
from blt.batch import Segment

WINDOW = 256


@torch.no_grad()
def bits_per_byte(lm: blt.LanguageModel, segments: list[Segment]) -> float:
    batches = [
        lm.prepare(blt.Batch.pack(segments[start : start + 32])) for start in range(0, len(segments), 32)
    ]
    losses = torch.cat([lm.model.losses(batch)[batch.scored_bytes] for batch in batches])
    return losses.double().mean().item() / math.log(2)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--checkpoint", required=True)
    arguments = parser.parse_args()
    lm, text = blt.load(arguments.checkpoint, device=arguments.device), Path(arguments.data).read_bytes()
    starts = range(0, len(text), WINDOW)
    # As in nanoGPT, a window's first byte is given and the 256 after it are scored.
    after_a_byte = [
        Segment.of(text, start + 1, min(start + 1 + WINDOW, len(text)))
        for start in starts
        if start + 1 < len(text)
    ]
    as_documents = [
        Segment.of(text[start : start + WINDOW], stop=len(text[start : start + WINDOW])) for start in starts
    ]
    results = {
        "bpb": bits_per_byte(lm, after_a_byte),
        "bpb_with_no_byte_given": bits_per_byte(lm, as_documents),
    }
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
