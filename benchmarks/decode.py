"""Tokens a second as a Llama model writes, beside transformers, and the share of memory bandwidth that this reaches.

python benchmarks/decode.py [--device cuda] [--random] [--compiled-peer]

Both libraries run their own `generate`, greedily, from the same files and prompt, and take turns. The clock runs from
the first new token to the last, so it leaves out the prompt. Every contender has run twice before.
"""

from __future__ import annotations

import argparse
import ctypes
import statistics
import tempfile
import time
from collections.abc import Callable

import numpy as np
import torch
import transformers

import minigrad as mg
from minigrad import models
from minigrad.devices.cpu import toolchain

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAME_SIZES = models.LlamaConfig(
    **{"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30},
    **{"num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 8192},
    **{"rms_norm_eps": 1e-5, "rope_theta": 100000, "tie_word_embeddings": True},
)
PROMPT = [504, 3575, 282, 4649, 314]  # "The capital of France is"
Run = Callable[[], list[tuple[int, float]]]  # each new token, and when it came

# Each thread adds up its share, reading from several places at once, and asking for lines ahead of time. The
# vectors are narrow because GCC passes those wider than the processor's through memory, at a quarter of the speed.
READ = """
#include <omp.h>
typedef unsigned Part __attribute__((vector_size(16), aligned(1)));
typedef Part Line[4];
unsigned read_all(const Line* lines, long count, long streams, long ahead) {
  unsigned total = 0;
#pragma omp parallel reduction(+ : total)
  {
    const long run = count / omp_get_num_threads() / streams;
    const Line* own = lines + omp_get_thread_num() * run * streams;
    Part sum = {0};
    for (long i = 0; i < run; i++)
      for (long s = 0; s < streams; s++) {
        const Line* line = own + s * run + i;
        __builtin_prefetch(line + ahead);
        sum += ((*line)[0] + (*line)[1]) + ((*line)[2] + (*line)[3]);
      }
    for (int lane = 0; lane < 4; lane++) total += sum[lane];
  }
  return total;
}
"""


def bandwidth(device: mg.Device) -> Callable[[], float]:
    """Bytes a second: on the CPU the best of several ways to read 512 MiB, and on a GPU a copy's reads and writes."""
    block = device.xp.arange(1 << 27, dtype=np.uint32)
    if device.type == "cuda":
        target = block.copy()
        ways, moved = [lambda: [device.assign(target, block) for _ in range(10)]], 20 * block.nbytes
    else:
        read = toolchain.find().load(READ).read_all
        read.argtypes, moved = [ctypes.c_void_p, *[ctypes.c_long] * 3], block.nbytes
        settings = [(streams, ahead) for streams in range(2, 9) for ahead in (8, 32)]
        ways = [lambda each=each: read(block.ctypes.data, block.nbytes // 64, *each) for each in settings]

    def seconds(way: Callable[[], object]) -> float:
        device.synchronize()
        start = time.perf_counter()
        way()
        device.synchronize()
        return time.perf_counter() - start

    return lambda: moved / min(map(seconds, ways))


def ours(model: models.Llama, prompt: list[int], count: int) -> tuple[Run, int]:
    """Also the bytes that a token needs: every weight once, and the cache as far as it is filled on average."""
    decoder, length = models.Decoder(model, len(prompt) + count), len(prompt) + count
    weights = sum(x.meta.nbytes for x in (*model.parameters(), *model.buffers()))
    weights -= 0 if model.config.tie_word_embeddings else model.model.embed_tokens.weight.meta.nbytes
    cache = sum(x.meta.nbytes for layer in decoder.cache.layers for x in layer) * (length - count // 2) // length
    tokens = lambda: models.generate(decoder, prompt, count, temperature=0)  # noqa: E731
    return (lambda: [(token, time.perf_counter()) for token in tokens()]), weights + cache


class Stamps(list):
    def put(self, tokens: torch.Tensor) -> None:
        self.append((int(tokens.flatten()[-1]), time.perf_counter()))

    def end(self) -> None:
        del self[0]  # the prompt


def theirs(name: str, device: str, dtype: str, prompt: list[int], count: int, compiled: bool) -> Run:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype)).to(device)
    model.generation_config.eos_token_id = None
    options = {}
    if compiled:  # with a cache of fixed size, and on a GPU in a CUDA graph
        options = {"cache_implementation": "static", "compile_config": transformers.CompileConfig()}
        options["compile_config"]._compile_all_devices = True

    def run() -> Stamps:
        ids, stamps = torch.tensor([prompt], device=device), Stamps()
        with torch.inference_mode(not compiled):
            model.generate(ids, max_new_tokens=count, do_sample=False, streamer=stamps, **options)
        return stamps

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--random", action="store_true", help="the default model's sizes with random weights")
    parser.add_argument("--compiled-peer", action="store_true", help="also transformers under torch.compile")
    parser.add_argument("--prompt-tokens", type=int, default=len(PROMPT))
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    device, prompt = mg.device(args.device), np.resize(PROMPT, args.prompt_tokens).tolist()
    usual = "bfloat16" if device.type == "cuda" else "float32"
    runs, nbytes = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        if args.random:
            with device:
                models.save_llama(models.Llama(SAME_SIZES).bfloat16(), folder)
        name = folder if args.random else args.model
        for compiled in range(1 + args.compiled_peer):
            label = f"transformers {usual}" + ", compiled" * compiled
            runs[label] = theirs(name, device.type, usual, prompt, args.tokens, bool(compiled))
        for dtype, quantize in [("float32", None), ("bfloat16", None), (usual, "int8"), (usual, "int4")]:
            model = models.load_llama(name, device=device, dtype=getattr(mg, dtype), quantize=quantize)
            label = f"minigrad {quantize or dtype}"
            runs[label], nbytes[label] = ours(model, prompt, args.tokens)

    texts = {label: [[token for token, _ in run()] for _ in range(2)][-1] for label, run in runs.items()}
    measure, rates, bandwidths = bandwidth(device), {label: [] for label in runs}, []
    for _ in range(args.rounds):
        for label, run in runs.items():
            time.sleep(0.3)  # so that the threads of the one before stop spinning
            times = [when for _, when in run()]
            assert len(times) == args.tokens
            rates[label].append((len(times) - 1) / (times[-1] - times[0]))
        bandwidths.append(measure())

    peer, ceiling = next(iter(runs)), statistics.median(bandwidths)
    print(f"{device.describe()}; torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{args.tokens} tokens after {len(prompt)}; bandwidth {ceiling / 1e9:.1f} GB/s")
    print(
        f"{'':32} {'tokens/s':>8} {'range':>15} {'ratio':>6} {'MB/token':>9} {'of bandwidth':>13} {'same tokens':>12}"
    )
    for label, found in rates.items():
        rate, same = statistics.median(found), int(np.equal(texts[label], texts[peer]).cumprod().sum())
        moved = f"{nbytes[label] / 1e6:9.0f} {nbytes[label] * rate / ceiling:13.0%}" if label in nbytes else " " * 23
        spread, ratio = f"{min(found):.1f} to {max(found):.1f}", rate / statistics.median(rates[peer])
        print(f"{label:32} {rate:8.1f} {spread:>15} {ratio:6.2f} {moved} {same:12}")


if __name__ == "__main__":
    main()
