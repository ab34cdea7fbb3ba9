"""Each patcher's speed on one core, and the memory of EntropyBasedTokenizer beside x-transformers' class."""

import harness
import torch
from x_transformers.entropy_based_tokenizer import EntropyBasedTokenizer as PeerTokenizer

from blt import EntropyBasedTokenizer
from blt.batch import Batch, Segment
from blt.models.build import initialised
from blt.models.byte_cnn import ByteCNNConfig
from blt.patching.entropy import EntropyConfig, EntropyPatcher
from blt.patching.entropy_model import entropy_source
from blt.patching.fixed import SpaceConfig, SpacePatcher, StridedConfig, StridedPatcher
from blt.patching.subword import SubwordConfig, SubwordPatcher
from blt.text.vocabulary import obtain_tokenizer

SIZE, ROW = 2**21, 8192


def main():
    arguments = harness.parser(__doc__).parse_args()
    torch.set_num_threads(1)
    data, cpu = harness.text(arguments.data, SIZE), torch.device("cpu")
    rows = [Segment.of(data, start, start + ROW) for start in range(0, SIZE, ROW)]
    batches = [Batch.pack(rows[start : start + 8]) for start in range(0, len(rows), 8)]
    table = entropy_source(initialised(ByteCNNConfig(context=ROW, layers=2, width=64), seed=0))
    tokenizer = obtain_tokenizer("bpe", 8192, lambda: [data.decode(errors="ignore")])
    patchers = {
        "strided": StridedPatcher(StridedConfig()),
        "space": SpacePatcher(SpaceConfig()),
        "space, max_length": SpacePatcher(SpaceConfig(max_length=8)),
        "subword": SubwordPatcher(SubwordConfig(), tokenizer),
    }
    for rule in ("global", "monotonic", "combined", "accumulated"):
        patchers[f"lookup, {rule}"] = EntropyPatcher(EntropyConfig(rule=rule, patch_size=5), table)
        patchers[f"lookup, {rule}"].fit(batches[0])
    work = {name: lambda each=each: [each(batch) for batch in batches] for name, each in patchers.items()}
    results = {
        "mb_per_second": {name: SIZE / 1e6 / seconds for name, seconds in harness.race(work, cpu, 3).items()}
    }

    torch.manual_seed(0)
    decoder, seq = torch.nn.Embedding(256, 256), torch.randint(256, (1, 16_384))
    threshold = torch.distributions.Categorical(logits=decoder.weight).entropy().quantile(0.6).item()
    results["tokenizer_peak_mb"] = {
        name: harness.peak_bytes(lambda cls=cls: cls(decoder, threshold, max_token_size=8)(seq), cpu) / 1e6
        for name, cls in (("ours", EntropyBasedTokenizer), ("peer", PeerTokenizer))
    }
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
