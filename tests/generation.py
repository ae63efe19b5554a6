"""Running `generate` on our cache, and checking every step against one unquantized pass."""

import torch
from transformers import GenerationMixin

from hf_quant_cache._compat import CACHE_ARGUMENT

# Of the worst step's logits, relative to their spread. int8 costs the tiny Llama up to 0.015; one lost token, 0.2.
TOLERANCE = 0.018
OURS = {"backend": "compressed-tensors"}


def generate(model, inputs, cache_config=OURS, cache=None, steps=14, **options):
    if cache is not None:
        options[CACHE_ARGUMENT] = cache
    elif cache_config is not None:
        options |= {"cache_implementation": "quantized", "cache_config": cache_config}
    torch.manual_seed(0)
    options = {"do_sample": False, "max_new_tokens": steps, "min_new_tokens": steps} | options
    if "pixel_values" in inputs:
        options["suppress_tokens"] = [model.config.image_token_index]
    # Whisper's own `generate` wraps this one and reshapes what it returns.
    return GenerationMixin.generate(model, **inputs, return_dict_in_generate=True, output_logits=True, **options)


def cache_of(output):
    return getattr(output, CACHE_ARGUMENT)


def step_logits(output):
    """`[sequences, steps, vocabulary]`, following each beam's ancestry."""
    logits = torch.stack(output.logits, 1)
    if getattr(output, "beam_indices", None) is None:
        return logits
    return logits[output.beam_indices.long(), torch.arange(logits.shape[1])]


def uncached_logits(model, inputs, sequences, steps):
    repeats = len(sequences) // len(next(iter(inputs.values())))
    inputs = {name: tensor.repeat_interleave(repeats, 0) for name, tensor in inputs.items()}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = sequences[:, :-1]
    else:
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, steps - 1), value=1)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        inputs |= {"input_ids": sequences[:, :-1], "attention_mask": mask, "position_ids": positions}
    with torch.no_grad():
        return model(**inputs, use_cache=False).logits[:, -steps:]


def logit_error(actual, expected, over_steps=torch.max):
    """The root-mean-square error of a step, by default the worst, relative to the spread of its logits."""
    actual, expected = actual.float().cpu(), expected.float().cpu()
    return over_steps((actual - expected).square().mean(-1).sqrt() / expected.std(-1)).item()


def error_against_uncached(model, inputs, output, over_steps=torch.max):
    expected = uncached_logits(model, inputs, output.sequences, len(output.logits))
    return logit_error(step_logits(output), expected, over_steps)


def route_of(cache):
    """The route that every step after the first took: "fused", "dequantized" or "mixed". Otherwise the counts."""
    halves = [getattr(cache, name, cache) for name in ("self_attention_cache", "cross_attention_cache")]
    counts = [(half.stats().fused_calls > 0, half.stats().dequantized_calls > 0) for half in halves]
    routes = {
        {(True, False): "fused", (False, True): "dequantized", (True, True): "mixed"}.get(each) for each in counts
    }
    return routes.pop() if len(routes) == 1 and None not in routes else str([half.stats() for half in halves])


def assert_ran(cache, backend, route="fused"):
    assert route_of(cache) == route
    assert getattr(cache, "self_attention_cache", cache).stats().backend == backend.name
