"""The largest difference between a Llama's hidden states and those of the latent transformer made from it."""

import harness
import torch
from transformers import AutoModel, AutoTokenizer

from blt.batch import Segments
from blt.formats.llama import Llama
from blt.nn.transformer import Transformer


@torch.no_grad()
def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    arguments = parser.parse_args()
    theirs = AutoModel.from_pretrained(arguments.model, dtype=torch.float32).to(arguments.device)
    llama = Llama.open(arguments.model)
    ours = Transformer(llama.config).to(arguments.device)
    weights = llama.latent_weights(arguments.device)
    ours.load_state_dict({name.removeprefix("latent.transformer."): value for name, value in weights})

    text = harness.text(arguments.data, 800).decode(errors="ignore")
    ids = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt").input_ids
    inputs = theirs.embed_tokens(ids.to(arguments.device))
    # The latent transformer has no final norm.
    states = theirs.norm(ours(inputs[0], Segments.of([ids.numel()], arguments.device)))
    expected = theirs(inputs_embeds=inputs).last_hidden_state[0]
    results = {"positions": ids.numel(), "largest_difference": (states - expected).abs().max().item()}
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
