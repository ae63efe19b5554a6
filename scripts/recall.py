"""Plants facts at several depths of a long prompt, and asks for each through every cache format.

python scripts/recall.py --tokens 6000 --prompts 3
"""

import argparse
import copy
import random

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLACES = ["bakery", "harbour", "library", "museum", "stadium", "tower", "garage", "theatre"]
FORMATS = {
    "unquantized": None,
    "int8": Config.dynamic("int8"),
    "int8/int4": Config.dynamic("int8", value_dtype="int4"),
    "int4": Config.dynamic("int4"),
}
_FILLER = [
    ["The baker", "A sailor", "My neighbour", "The teacher", "An old friend", "The gardener"],
    ["walked past", "painted", "wrote about", "looked for", "talked about", "dreamed of"],
    ["the river", "a green door", "the market", "an empty field", "the long road", "a small boat"],
    ["in the morning.", "last winter.", "after lunch.", "for hours.", "once again.", "in the rain."],
]


def planted(tokens: int, seed: int) -> tuple[str, dict[str, str]]:
    """A text of about `tokens` tokens with a code for each place, evenly spaced, and those codes."""
    chance = random.Random(seed)
    codes = {place: str(chance.randrange(10_000, 100_000)) for place in chance.sample(PLACES, len(PLACES))}
    sentences = []
    for place, code in codes.items():
        sentences.append(f"The secret code of the {place} is {code}.")
        sentences += [" ".join(map(chance.choice, _FILLER)) for _ in range(tokens // len(codes) // 10)]
    return " ".join(sentences), codes


@torch.no_grad()
def found_facts(tokens: int, prompts: int, formats: list[str]) -> dict[str, set[tuple[int, str]]]:
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        AutoTokenizer.from_pretrained(MODEL),
    )
    found: dict[str, set[tuple[int, str]]] = {name: set() for name in formats}
    for seed in range(prompts):
        text, codes = planted(tokens, seed)
        prompt = tokenizer(text, return_tensors="pt").input_ids
        for name in formats:
            config = FORMATS[name]
            cache = DynamicCache() if config is None else CompressedTensorsCache(config)
            model(prompt, past_key_values=cache, logits_to_keep=1)
            for place, code in codes.items():
                # The question comes after the prefill, so that it too reads the cache. Greedy decoding gives the code
                # exactly if each of its tokens is the likeliest after those before it.
                question = tokenizer(f" The secret code of the {place} is {code}", return_tensors="pt").input_ids
                asked = copy.deepcopy(cache)
                guesses = model(question[:, :-1], past_key_values=asked).logits.argmax(-1)
                assert config is None or asked.stats().fused_calls
                if torch.equal(guesses[:, -len(code) :], question[:, -len(code) :]):  # A token for each digit.
                    found[name].add((seed, place))
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=6000)
    parser.add_argument("--prompts", type=int, default=3)
    arguments = parser.parse_args()
    results = found_facts(arguments.tokens, arguments.prompts, list(FORMATS))
    for name, facts in results.items():
        lost = len(results["unquantized"] - facts)
        print(f"{name}: found {len(facts)} of {arguments.prompts * len(PLACES)}; lost {lost} that unquantized found")
