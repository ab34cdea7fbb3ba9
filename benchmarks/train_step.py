"""A training step (forward, backward, optimizer) beside transformers' BltForCausalLM, on equal shapes."""

import harness
import torch
import torch.nn.functional as F

from blt.batch import Batch, Segment
from blt.models.blt.config import paper_flops_per_byte
from blt.models.build import initialised
from blt.training.config import OptimizerConfig
from blt.training.cpu_tuning import keep_freed_memory, widest_products
from blt.training.metrics import matmul_rate
from blt.training.model import compile_layers, join_tables
from blt.training.optimizer import Optimizer, prepare_weights

STEP_BYTES = 8192


def make_batch(data, context, device):
    """One document a row, with patches of 4.5 bytes on average and as many in each row."""
    rows = STEP_BYTES // context
    documents = [data[row * context : (row + 1) * context] for row in range(rows)]
    batch = Batch.pack([Segment.of(document, stop=context) for document in documents])
    ends = torch.zeros(rows, context, dtype=torch.bool)
    generator = torch.Generator().manual_seed(0)
    for row in ends:
        row[0] = True
        row[
            1 + torch.randperm(context - 1, generator=generator)[: round(context / harness.PATCH_SIZE) - 1]
        ] = True
    return batch.with_patches(ends.flatten()).to(device)


def precision(device):
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


def our_step(model, batch, sparse=False):
    config = OptimizerConfig(lr=1e-4, sparse_hash_updates=sparse)
    prepare_weights(model, config)
    join_tables(model)
    optimizer = Optimizer(model, config)

    def step():
        with precision(model.device):
            loss = model.losses(batch).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def peer_step(model, batch):
    context = model.config.context
    peer = harness.peer(model, harness.entropy_patcher(context, threshold=1.0)).train()
    optimizer = torch.optim.AdamW([w for w in peer.parameters() if w.requires_grad], lr=1e-4, fused=True)
    stops = batch.patches.ends.view(-1, context).nonzero()[:, 1].view(len(batch) // context, -1) + 1
    lengths = F.pad(F.pad(stops, (1, 0)), (0, 1), value=context + 1).diff()

    def step():
        with precision(model.device):
            logits = peer(batch.inputs.view(-1, context), patch_lengths=lengths, use_cache=False).logits
            loss = F.cross_entropy(logits.flatten(0, 1), batch.targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--contexts", type=int, nargs="+", default=[1024, 4096, 8192])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="time ours under torch.compile")
    arguments = parser.parse_args()
    keep_freed_memory()  # Both as in training. They serve the peer too.
    with widest_products(arguments.device):
        measure(arguments)


def measure(arguments):
    device, data = arguments.device, harness.text(arguments.data, STEP_BYTES)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32

    def build(context, rows=20_000):
        model = initialised(harness.blt_config(context, rows), seed=0).to(device)
        if arguments.compile:
            compile_layers(model)
        return model

    results = {"speedup": {}, "seconds": {}}
    for context in arguments.contexts:
        model, batch = build(context), make_batch(data, context, device)
        steps = {"peer": peer_step(model, batch), "ours": our_step(model, batch)}
        torch.testing.assert_close(
            steps["ours"](), steps["peer"](), rtol=1e-2 if device.type == "cuda" else 1e-4, atol=0
        )
        times = results["seconds"][context] = harness.race(steps, device, arguments.repeats, warm_ups=0)
        results["speedup"][context] = times["peer"] / times["ours"]

    # The rest is at the last context.
    flops = 3 * STEP_BYTES * paper_flops_per_byte(model.config, harness.PATCH_SIZE)
    results["matmul_flops_per_second"] = matmul_rate(device, dtype, repeats=20)
    results["matmul_share"] = flops / times["ours"] / results["matmul_flops_per_second"]
    held = 3 * 4 * sum(weight.numel() for weight in model.parameters())  # Weights and both moments.
    results["peak_bytes"] = {name: held + harness.peak_bytes(step, device) for name, step in steps.items()}
    results["memory_ratio"] = results["peak_bytes"]["ours"] / results["peak_bytes"]["peer"]
    tables = {
        "small": steps["ours"],
        "sparse": our_step(build(context, 500_002), batch, sparse=True),
        "dense": our_step(build(context, 500_002), batch),
    }
    times = harness.race(tables, device, arguments.repeats)
    results["large_tables_ratio"] = {name: times[name] / times["small"] for name in ("sparse", "dense")}
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
