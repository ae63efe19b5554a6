"""One model of each kind, on the head widths of the real one, under the attention that it gets by default."""

import pytest
import torch

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache.cache.history import History

from ..families import prompts, tiny_model
from ..generation import OURS, assert_ran, cache_of, error_against_uncached, generate

PADDED = {"batch": 2, "padding": 30}
# The family: its real widths, its route, and the mean error of its steps in int8 and int4.
KINDS = {
    "Llama": ({"head_dim": 128}, "fused", 0.0054, 0.083),
    "GPT-2": ({"hidden_size": 256}, "fused", 0.002, 0.03),
    "GPTBigCode": ({"hidden_size": 256, "num_attention_heads": 2}, "fused", 0.0028, 0.052),
    "Mistral": ({"head_dim": 128}, "fused", 0.007, 0.087),
    "Gemma 2": ({"head_dim": 256, "query_pre_attn_scalar": 256}, "fused", 0.0027, 0.041),
    "Gemma 3n": ({"head_dim": 256}, "fused", 0.0034, 0.044),
    "Gemma 4": ({}, "fused", 0.0087, 0.099),
    "gpt-oss": ({"head_dim": 64}, "fused", 0.0063, 0.11),
    "Qwen 3.5": ({"head_dim": 256}, "fused", 0.0012, 0.02),
    "Falcon-H1": ({"head_dim": 128}, "fused", 0.0061, 0.11),
    "LLaVA": ({}, "fused", 0.0044, 0.063),
    "T5": ({"d_kv": 64}, "fused", 0.0003, 0.0049),
    "Whisper": ({"d_model": 256}, "fused", 0.00038, 0.0054),
    "DeepSeek V3": ({}, "fused", 0.0042, 0.055),
    "BLOOM": ({"hidden_size": 256}, "fused", 0.0006, 0.0094),
}
MARGIN = 1.3


def error_of(family, device, code="int8", **options):
    widths = KINDS[family][0]
    model, inputs = tiny_model(family, device=device, **widths), prompts(family, **PADDED, device=device)
    output = generate(model, inputs, OURS | {"dtype": code}, steps=8, **options)
    return error_against_uncached(model, inputs, output, torch.mean), cache_of(output)


@pytest.mark.parametrize("code", ["int8", "int4"])
@pytest.mark.parametrize("family", KINDS)
def test_route_and_logits(native, family, code):
    _, route, *clean_errors = KINDS[family]
    error, cache = error_of(family, native.device, code)
    assert_ran(cache, native, route)
    assert getattr(cache, "cross_attention_cache", cache).config._format == code
    assert error < MARGIN * clean_errors[code == "int4"]


def inverted(mask):
    return ~mask if mask.dtype == torch.bool else torch.where(mask > -1e4, torch.finfo(mask.dtype).min, 0.0)


def without_a_token(mask):
    return mask.index_fill(3, torch.tensor(mask.shape[3] - 30), False if mask.dtype == torch.bool else -torch.inf)


FAULTS = {
    "ignores the mask": lambda scoring: scoring._replace(mask=None),
    "inverts the mask": lambda scoring: scoring._replace(mask=inverted(scoring.mask)),
    "misses a token": lambda scoring: scoring._replace(mask=without_a_token(scoring.mask)),
    "drops softcap and sinks": lambda scoring: scoring._replace(softcap=0.0, sinks=None),
}


@pytest.mark.parametrize(
    ("family", "fault", "code"),
    [
        ("Llama", "ignores the mask", "int4"),
        ("Llama", "misses a token", "int8"),
        ("Gemma 2", "inverts the mask", "int4"),  # These three have float masks.
        ("gpt-oss", "inverts the mask", "int4"),
        ("T5", "ignores the mask", "int8"),
        ("Gemma 2", "drops softcap and sinks", "int8"),
        ("gpt-oss", "drops softcap and sinks", "int8"),
    ],
)
def test_the_tolerance_catches_a_kernel_that(family, fault, code, monkeypatch):
    attend = History.attend
    monkeypatch.setattr(History, "attend", lambda *arguments: attend(*arguments[:2], FAULTS[fault](arguments[2])))
    assert error_of(family, "cpu", code)[0] > MARGIN * KINDS[family][2 + (code == "int4")]


def draft_for(model, family):
    """Right now and then, so that drafts are both kept and taken back."""
    draft = tiny_model(family if model.config.is_encoder_decoder else "Llama", device=model.device)
    draft.get_output_embeddings().weight[::2] *= 0.5
    draft.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0.0)
    return draft


# The prompts, the cache's settings, and the options of `generate`.
MODES = {
    "sampling": (PADDED, {}, {"do_sample": True, "num_return_sequences": 2}),
    "beams": (PADDED, {}, {"num_beams": 3, "num_return_sequences": 2}),
    "prompt lookup": ({}, {}, {"prompt_lookup_num_tokens": 4}),
    "draft model": ({}, {}, {}),
    "fixed size": (PADDED, {"max_cache_len": 128}, {"disable_compile": True}),
    "chunked prefill": (PADDED, {}, {"prefill_chunk_size": 12}),
}
# Between them: windows, layers that share keys, eager attention, states of other kinds, and a pair of caches.
STORAGE_KINDS = ["Gemma 3n", "gpt-oss", "Qwen 3.5", "Falcon-H1", "T5"]
# The mean error of a step, in the mode where it is largest.
MODE_ERRORS = {
    ("Gemma 3n", "int8"): 0.0022,
    ("gpt-oss", "int8"): 0.0071,
    ("Qwen 3.5", "int8"): 0.0011,
    ("Falcon-H1", "int8"): 0.0059,
    ("T5", "int8"): 0.00029,
    ("Gemma 3", "int4"): 0.052,
    ("Gemma 3", "int8/int4"): 0.028,
}
MODE_CASES = [
    *(
        (family, mode, "int8")
        for family in STORAGE_KINDS
        for mode in MODES
        if (family, mode) != ("T5", "chunked prefill")
    ),
    *(("Gemma 3", mode, "int4") for mode in MODES),
    ("Gemma 3", "beams", "int8/int4"),
]


@pytest.mark.parametrize(("family", "mode", "code"), MODE_CASES)
def test_decoding_modes(native, family, mode, code):
    prompt_options, settings, options = MODES[mode]
    settings = OURS | settings | dict(zip(("dtype", "value_dtype"), code.split("/"), strict=False))
    model, inputs = tiny_model(family, device=native.device), prompts(family, **prompt_options, device=native.device)
    if mode == "draft model":
        options = {"assistant_model": draft_for(model, family)}
    try:
        output = generate(model, inputs, settings, steps=10, **options)
    except ValueError as error:
        if "not supported with stateful models" not in str(error):
            raise
        pytest.skip("this transformers refuses it with any cache")
    assert_ran(cache_of(output), native)
    assert error_against_uncached(model, inputs, output, torch.mean) < MARGIN * MODE_ERRORS[family, code]


@pytest.mark.parametrize("family", ["Gemma 3n", "Qwen 3.5", "Falcon-H1", "DeepSeek V3"])
def test_a_saved_cache_goes_on_as_if_it_had_not_stopped(native, family, tmp_path):
    model, inputs = tiny_model(family, device=native.device), prompts(**PADDED, device=native.device)
    whole, start = generate(model, inputs, steps=8), generate(model, inputs, steps=3)
    cache_of(start).save(tmp_path / "cache")
    cache = CompressedTensorsCache.load(tmp_path / "cache", native.device)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 3), value=1)
    rest = generate(model, {"input_ids": start.sequences, "attention_mask": mask}, cache=cache, steps=5)
    assert_ran(cache, native, KINDS[family][1])
    # A GPU sums experts in no fixed order, and the last bit of a query can tip its rounding to float16.
    tolerance = 1e-5 if native.device == "cpu" else 2e-3
    torch.testing.assert_close(torch.stack(rest.logits), torch.stack(whole.logits[3:]), rtol=0, atol=tolerance)
