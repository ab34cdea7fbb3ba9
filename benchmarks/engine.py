"""The engine's decoding: what a batch gains, and how near one sequence comes to the limit of memory."""

import statistics
import time
from collections.abc import Sequence
from typing import Any

import harness
import torch
from torch import nn

import blt
from blt.batch import BOS, byte_ids
from blt.compose import compose
from blt.models.base import Model, ModelConfig
from blt.models.build import skeleton
from blt.patching.entropy import EntropyConfig, EntropyPatcher
from blt.training.resolve import stages_of

PROMPT, BYTES_READ = 128, 64
SAMPLED: dict[str, Any] = {"seed": 0, "allow_eos": False}


def random_model(config: ModelConfig, device: torch.device, dtype: torch.dtype = torch.float32) -> Model:
    """Drawn on the device, which for a large model takes a moment instead of minutes."""
    model = skeleton(config).to(dtype).to_empty(device=device).eval().requires_grad_(False)
    for weight in model.parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5) if weight.ndim > 1 else weight.fill_(1)
    return model


def untrained(
    model: Model, entropy: ModelConfig, patch_size: float, prompts: Sequence[bytes], new: int
) -> blt.LanguageModel:
    """With a threshold that gives `patch_size` on its own output."""
    patcher = EntropyPatcher(EntropyConfig(threshold=99.0), random_model(entropy, model.device))
    prompts = prompts[:8]
    added = blt.LanguageModel(model, patcher).generate(prompts, new, **SAMPLED)
    texts = blt.Batch.of_inputs(
        [[BOS, *byte_ids(prompt + rest)] for prompt, rest in zip(prompts, added, strict=True)]
    )
    entropies = patcher.entropies(texts.to(model.device)).view(len(prompts), -1)[:, -new:]
    threshold = float(entropies.quantile(1 - 1 / patch_size))
    return blt.LanguageModel(model, patcher.with_threshold(threshold), patch_size)


def preset(
    keys: Sequence[str], prompts: Sequence[bytes], new: int, device: torch.device, dtype: torch.dtype
) -> Any:
    first, last = stages_of(compose("train", keys))
    assert last.patcher
    model = random_model(last.model, device, dtype)
    return untrained(model, first.model, last.patcher.expected_patch_size, prompts, new)


def decoding(engine: blt.Engine, prompts: Sequence[bytes], new: int) -> dict[str, float]:
    """After the step that takes in the prompts."""
    results = [engine.submit(prompt, new + 1, **SAMPLED) for prompt in prompts]
    engine.step()
    passes, start = engine.latent_passes, time.perf_counter()
    engine.run()
    seconds, size = time.perf_counter() - start, sum(each.new_bytes - 1 for each in results)
    return {
        "bytes_per_second": size / seconds,
        "latent_passes_per_byte": (engine.latent_passes - passes) / size,
    }


def best(runs: Sequence[dict[str, float]]) -> dict[str, float]:
    return max(runs, key=lambda run: run["bytes_per_second"])


def batching(lm: blt.LanguageModel, prompts: Sequence[bytes], new: int, **mode: bool) -> dict[str, Any]:
    engines = {rows: blt.Engine(lm, rows, **mode) for rows in (1, 8, 32)}
    rounds = [{rows: decoding(each, prompts[:rows], new) for rows, each in engines.items()} for _ in range(5)]
    runs = {rows: best([each[rows] for each in rounds]) for rows in engines}
    return {
        "bytes_per_second": {rows: run["bytes_per_second"] for rows, run in runs.items()},
        "over_one": {rows: runs[rows]["bytes_per_second"] / runs[1]["bytes_per_second"] for rows in (8, 32)},
        "patch_size": 1 / runs[1]["latent_passes_per_byte"],
        "latent_passes_per_32_bytes_at_32": 32 * runs[32]["latent_passes_per_byte"],
    }


def against_memory(lm: blt.LanguageModel, prompt: bytes, new: int, **mode: bool) -> dict[str, float]:
    """Beside three ways to read the matrices that a byte needs. The rate of memory drifts, so all take turns."""
    model, device = lm.model, lm.model.device
    encoder, decoder = model.encoder, model.decoder

    def matrices(*parts: nn.Module) -> set[torch.Tensor]:
        return {each.weight for part in parts for each in part.modules() if isinstance(each, nn.Linear)}

    by_patch = matrices(
        model.latent, encoder.patch_projection, encoder.cross_attention, decoder.patch_projection
    )
    by_patch |= matrices(*(layer.kv for layer in decoder.cross_attention))
    by_byte = matrices(model, lm.patcher) - by_patch
    block, engine, rounds = torch.ones(2**28, device=device), blt.Engine(lm, 1, **mode), []
    for _ in range(7):
        run = decoding(engine, [prompt], new // 2)
        passes, seconds = run["latent_passes_per_byte"], BYTES_READ / run["bytes_per_second"]
        read = [
            matrix
            for index in range(BYTES_READ)
            for matrix in (by_byte | by_patch if int((index + 1) * passes) > int(index * passes) else by_byte)
        ]
        ways = {
            "matrix_vector_products": lambda read=read: [each.mv(each[0]) for each in read],
            "sums": lambda read=read: [each.sum() for each in read],
            "sum_of_one_block": block.sum,
        }
        times = harness.race(ways, device, repeats=1, warm_ups=0)
        rate = block.nbytes / times["sum_of_one_block"]
        times["sum_of_one_block"] = sum(each.nbytes for each in read) / rate
        rounds.append(
            {
                "bytes_per_second": run["bytes_per_second"],
                "patch_size": 1 / passes,
                "block_gb_per_second": rate / 1e9,
            }
            | {f"time_over_{way}": seconds / each for way, each in times.items()}
        )
    return {key: statistics.median(each[key] for each in rounds) for key in rounds[0]}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--checkpoint", help="a trained model to batch, instead of speedrun_entropy's shape")
    parser.add_argument("--modes", nargs="+", help="each is eager, or cuda_graphs and compile joined by +")
    parser.add_argument("--parts", nargs="+", default=["batching", "large", "small"])
    parser.add_argument("--preset", help="a key such as model=blt_small, for the batched and the large model")
    parser.add_argument("--new-bytes", type=int, default=256)
    arguments = parser.parse_args()
    new = arguments.new_bytes
    device, text, results = arguments.device, harness.text(arguments.data, 32 * 1024), {}
    prompts, on_gpu = (
        [text[start : start + PROMPT] for start in range(0, len(text), 1024)],
        device.type == "cuda",
    )
    torch.manual_seed(0)
    for name in arguments.modes or (["eager", "cuda_graphs", "cuda_graphs+compile"] if on_gpu else ["eager"]):
        mode, found = {key: True for key in name.split("+") if key != "eager"}, {}
        if "batching" in arguments.parts:
            lm = (
                blt.load(arguments.checkpoint, device=device)
                if arguments.checkpoint
                else preset(
                    [arguments.preset or "experiment=speedrun_entropy"], prompts, new, device, torch.float32
                )
            )
            found["batching"] = batching(lm, prompts, new, **mode)
        if "small" in arguments.parts:
            model, entropy = random_model(harness.blt_config(16_384), device), harness.entropy_patcher(16_384)
            lm = untrained(model, entropy.source.config, harness.PATCH_SIZE, [text[:1024]], new)
            engine = blt.Engine(lm, 1, **mode)
            found["small"] = best([decoding(engine, [text[:1024]], new) for _ in range(4)])
        if "large" in arguments.parts:
            key = arguments.preset or ("experiment=paper_1b" if on_gpu else "model=blt_base")
            lm = preset([key], prompts, new, device, torch.bfloat16 if on_gpu else torch.float32)
            found[key.partition("=")[2]] = against_memory(lm, prompts[0], new, **mode)
        results[name] = found
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
