"""Plants facts at several depths of a long prompt, and asks for each through every cache format.

python scripts/recall.py --tokens 4000 --prompts 2
"""

import argparse
import copy
import random

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each ends in a number. They are worded unlike each other, or so small a model mixes them up even unquantized.
FACTS = [
    "The secret password is",
    "Flight number",
    "Our zip code:",
    "Tickets sold this year =",
    "Invoice #",
    "Mount Orlo's height in feet:",
    "Call the doctor on extension",
    "The winning lottery draw was",
]
FORMATS = {
    "unquantized": None,
    "int8": Config.dynamic("int8"),
    "int8/int4": Config.dynamic("int8", value_dtype="int4"),
    "int4": Config.dynamic("int4"),
    "int3": Config.dynamic("int3"),
    "int2": Config.dynamic("int2"),
    "fp8": Config.dynamic("fp8"),
}
_FILLER = [
    ["The baker", "A sailor", "My neighbour", "The teacher", "An old friend", "The gardener"],
    ["walked past", "painted", "wrote about", "looked for", "talked about", "dreamed of"],
    ["the river", "a green door", "the market", "an empty field", "the long road", "a small boat"],
    ["in the morning.", "last winter.", "after lunch.", "for hours.", "once again.", "in the rain."],
]


def planted(tokens: int, seed: int) -> tuple[str, dict[str, str]]:
    """A text of about `tokens` tokens with the facts evenly spaced, and each one's number."""
    chance = random.Random(seed)
    codes = {fact: str(chance.randrange(10_000, 100_000)) for fact in chance.sample(FACTS, len(FACTS))}
    sentences = []
    for fact, code in codes.items():
        sentences.append(f"{fact} {code}.")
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
        model(prompt, past_key_values=(exact := DynamicCache()), logits_to_keep=1)
        for name in formats:
            config = FORMATS[name] if name in FORMATS else Config.from_pretrained(name)
            cache = DynamicCache() if config is None else CompressedTensorsCache(config)
            for index, layer in enumerate(exact.layers):  # A prompt sees its exact states, whatever the cache.
                cache.update(layer.keys, layer.values, index)
            for fact, code in codes.items():
                # The question comes after the prefill, so that it too reads the cache. Greedy decoding gives the code
                # exactly if each of its tokens is the likeliest after those before it.
                question = tokenizer(f" {fact} {code}", return_tensors="pt").input_ids
                asked = copy.deepcopy(cache)
                guesses = model(question[:, :-1], past_key_values=asked).logits.argmax(-1)
                assert config is None or (asked.stats().fused_calls and asked.stats().backend == "cpu")
                if torch.equal(guesses[:, -len(code) :], question[:, -len(code) :]):  # A token for each digit.
                    found[name].add((seed, fact))
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--prompts", type=int, default=2)
    parser.add_argument("--config", action="append", default=[], metavar="FOLDER", help="a saved config to add")
    arguments = parser.parse_args()
    results = found_facts(arguments.tokens, arguments.prompts, [*FORMATS, *arguments.config])
    for name, facts in results.items():
        lost = len(results["unquantized"] - facts)
        print(f"{name}: found {len(facts)} of {arguments.prompts * len(FACTS)}; lost {lost} that unquantized found")
