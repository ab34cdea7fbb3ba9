"""A model of the Llama family here and in transformers: its logits, and its scores through the harness's `hf` model."""

from typing import Any

import harness
import torch
from lm_eval.models.huggingface import HFLM

import blt
from blt.batch import Batch, Segment
from blt.evaluation.tasks import TaskChoice, Tasks


@torch.no_grad()
def largest_difference(lm: blt.LanguageModel, peer: HFLM, text: str) -> float:
    theirs = peer.model(peer.tokenizer(text, return_tensors="pt").input_ids.to(peer.device)).logits[0]
    ours = lm.model.run(lm.prepare(Batch.pack([Segment.of(text.encode())]))).logits
    return (ours[-len(theirs) :] - theirs).abs().max().item()


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tasks", nargs="*", default=[], help="files or names, as for eval.py")
    parser.add_argument("--limit", type=int)
    arguments = parser.parse_args()
    lm = blt.load(arguments.model, device=arguments.device)
    peer = HFLM(arguments.model, device=str(arguments.device), dtype="float32", batch_size=16)
    text = harness.text(arguments.data, 2000).decode(errors="ignore")
    results: dict[str, Any] = {"largest_difference_of_logits": largest_difference(lm, peer, text)}
    for task in arguments.tasks:
        ours = Tasks([TaskChoice(task)], run_code=False).run(lm, None, arguments.limit)
        theirs = Tasks([TaskChoice(task)], run_code=False).scores_of(peer, arguments.limit)
        for name, metrics in ours.items():
            results[name] = {
                key: {"ours": value, "hf": theirs[name][key]}
                for key, value in metrics.items()
                if key in ("acc", "acc_norm")
            }
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
