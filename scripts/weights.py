"""Times decode steps with FP8 weights and an int4 cache, beside bfloat16 weights and DynamicCache.

python scripts/weights.py [MODEL] [--tokens 4096 8000]
"""

import argparse

import torch
from transformers import AutoModelForCausalLM

from hf_quant_cache import load_fp8
from hf_quant_cache.bench.measuring import interleaved
from hf_quant_cache.bench.model_steps import Case, Decoder

ROUNDS = 15


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--tokens", nargs="+", type=int, default=[4096, 8000])
    arguments = parser.parse_args()
    plain = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    fp8 = load_fp8(arguments.model, dtype=torch.bfloat16)
    setups = {
        "bfloat16, DynamicCache": (plain, "dynamic"),
        "bfloat16, int4": (plain, "int4"),
        "FP8, int4": (fp8, "int4"),
    }
    for tokens in arguments.tokens:
        decoders = {name: Decoder(model, cache, Case(1, tokens), ROUNDS) for name, (model, cache) in setups.items()}
        for name, timing in interleaved(decoders, ROUNDS, plain.device).items():
            total = setups[name][0].get_memory_footprint() + decoders[name].peak_bytes
            print(
                f"{tokens} tokens, {name}: {1000 / timing.median:.1f} tokens/s in {total / 2**20:.0f} MiB", flush=True
            )
        del decoders


if __name__ == "__main__":
    main()
