"""One request on a CPU, in fp32 and int8: beside transformers, llama.cpp and the time to read the weights.

llama.cpp takes part if `llama-bench` is on the PATH. All take turns, and the clock starts once the prompt is read.
"""

import json
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import engine
import harness
import torch

import blt

PROMPT = "It was the best of times, it was the worst of times,"
TOKENS = 64
SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}


def write_random_llama(folder: Path, text: bytes) -> None:
    """Of SmolLM2-135M's sizes. Its tokens are the text's commonest, and then made-up ones of five letters."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([text.decode(errors="ignore")], special_tokens=["<s>"], show_progress=False)
    tokenizer = json.loads(trained.to_str())
    vocabulary, words = tokenizer["model"]["vocab"], map("".join, product("abcdefghij", repeat=5))
    while len(vocabulary) < SMOLLM2["vocab_size"]:
        vocabulary.setdefault(next(words), len(vocabulary))
    LlamaForCausalLM(LlamaConfig(**SMOLLM2, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)
    (file := folder / "tokenizer.json").write_text(json.dumps(tokenizer), "utf-8")
    PreTrainedTokenizerFast(tokenizer_file=str(file), bos_token="<s>", eos_token="<s>").save_pretrained(
        folder
    )


def write_gguf(peer: Any, file: Path) -> None:
    """In Q8_0, for timing only: it has no vocabulary, and its heads are in transformers' order."""
    import gguf

    config, writer = peer.config, gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in peer.named_parameters():
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.ndim > 1 else "F32"]
        values = gguf.quantize(weight.detach().numpy(), kind)
        writer.add_tensor(names.get_name(name, [".weight"]), values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(file: Path) -> float:
    options = f"-p 0 -n {TOKENS} -r 1 -t {torch.get_num_threads()} -ngl 0 -o json".split()
    printed = subprocess.run(["llama-bench", "-m", file, *options], check=True, capture_output=True).stdout
    return json.loads(printed)[0]["avg_ts"]


def transformers(peer: Any, ids: torch.Tensor) -> float:
    def seconds(count: int) -> float:
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        return harness.seconds(lambda: peer.generate(ids, **options), harness.CPU)

    return TOKENS / (seconds(TOKENS + 1) - seconds(1))


def ours(lm: blt.LanguageModel, is_converted: bool = False) -> float:
    """Tokens per second. A converted model's are its patches."""
    running = blt.Engine(lm, 1)
    running.submit(PROMPT, 2000, temperature=0, allow_eos=False)
    running.step()
    steps, start = 0, time.perf_counter()
    while running.busy and (running.latent_passes if is_converted else steps) < TOKENS:
        running.step()
        steps += 1
    return (running.latent_passes if is_converted else steps) / (time.perf_counter() - start)


def readings(block: torch.Tensor) -> float:
    return 1 / harness.race({"sum": block.sum}, harness.CPU, repeats=5)["sum"]


def in_turns(rates: dict[str, Callable[[], float]], rounds: int, *ratios: tuple[str, str]) -> dict[str, Any]:
    """Medians, of the rates and of their ratios within a round."""
    found = [{name: rate() for name, rate in rates.items()} for _ in range(rounds + 1)][1:]
    return {"per_second": {name: statistics.median(each[name] for each in found) for name in rates}} | {
        f"{one}_over_{other}": statistics.median(each[one] / each[other] for each in found)
        for one, other in ratios
        if other in rates
    }


def of_llama(name: str, scratch: Path, rounds: int) -> dict[str, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    peer = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    harness.command("convert", f"checkpoint={name}", f"output={scratch / 'converted'}")
    rates = {dtype: partial(ours, blt.load(name, dtype=dtype)) for dtype in ("float32", "int8")}
    rates["converted"] = partial(ours, blt.load(scratch / "converted", dtype="int8"), is_converted=True)
    ids = AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").input_ids
    rates["transformers"] = partial(transformers, peer, ids)
    rates["reading_8_bits"] = partial(readings, torch.ones(peer.num_parameters() // 4))
    if shutil.which("llama-bench"):
        write_gguf(peer, scratch / "model.gguf")
        rates["llama_cpp"] = partial(llama_cpp, scratch / "model.gguf")
    others = ("float32", "transformers", "llama_cpp", "reading_8_bits")
    return in_turns(rates, rounds, *(("int8", each) for each in others), ("converted", "int8"))


def of_blt(text: bytes, rounds: int) -> dict[str, Any]:
    """Rounding can change the sampled text, so the speeds compare only if both have the same patch size."""
    torch.manual_seed(0)
    prompts, sizes = [text[: engine.PROMPT]], {}
    lm = engine.preset(["model=blt_base"], prompts, 128, harness.CPU, torch.float32)
    models = {"float32": lm, "int8": deepcopy(lm).to(dtype="int8")}

    def rate(name: str) -> float:
        found = engine.decoding(blt.Engine(models[name], 1), prompts, 128)
        sizes[name] = 1 / found["latent_passes_per_byte"]
        return found["bytes_per_second"]

    speeds = in_turns({name: partial(rate, name) for name in models}, rounds, ("int8", "float32"))
    return speeds | {"patch_size": sizes}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument(
        "--llama", help="a folder or a hub name; by default random weights of SmolLM2-135M's sizes"
    )
    parser.add_argument("--parts", nargs="+", default=["llama", "blt_base"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments, results = parser.parse_args(), {}
    text = harness.text(arguments.data, 200_000)
    torch.manual_seed(0)
    if "llama" in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            if not arguments.llama:
                write_random_llama(Path(folder, "llama"), text)
            results["llama_tokens"] = of_llama(
                arguments.llama or f"{folder}/llama", Path(folder), arguments.rounds
            )
    if "blt_base" in arguments.parts:
        results["blt_base_bytes"] = of_blt(text, arguments.rounds)
    harness.report(results, arguments)


if __name__ == "__main__":
    main()
