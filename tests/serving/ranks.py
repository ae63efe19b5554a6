"""What each tensor-parallel rank runs, and one process alone for comparison."""

import os

import torch
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from hf_quant_cache import CompressedTensorsCache, generate_batch
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache._compat import HAS_CONTINUOUS_BATCHING

from ..families import PROMPT, prompts
from ..generation import cache_of, generate, route_of, step_logits
from .serve import batching, greedy, random_prompts


def observe(model, config):
    inputs = prompts(batch=2, padding=3)
    outputs = {
        "static": generate(model, inputs, config, steps=4),
        "own cache": generate(model, inputs, cache=CompressedTensorsCache(config, max_cache_len=PROMPT + 4), steps=4),
        "dynamic": generate(model, inputs, Config.dynamic("int8"), steps=4),
    }
    seen = {
        name: {
            "logits": step_logits(output),
            "codes": cache_of(output)._quantized_value_cache[0],
            "route": (route_of(cache_of(output)), cache_of(output).stats().backend),
        }
        for name, output in outputs.items()
    }
    if HAS_CONTINUOUS_BATCHING:
        results = generate_batch(model, random_prompts(5, 40), config, greedy(), batching(max_batch_tokens=24))
        seen["paged"] = [(result.generated_tokens, result.logprobs) for result in results.values()]
    return seen


def run_rank(folder):
    sharding = DistributedConfig(tp_size=int(os.environ["WORLD_SIZE"]))
    seen = {}
    for path in sorted(folder.glob("*/config.json")):
        model = AutoModelForCausalLM.from_pretrained(path.parent, distributed_config=sharding)
        seen[path.parent.name] = observe(model, Config.from_pretrained(path.parent / "scales"))
    torch.save(seen, folder / f"rank{os.environ['RANK']}.pt")
