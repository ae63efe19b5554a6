"""Runs every cell of the table in docs/support.md."""

from pathlib import Path

import pytest
import torch

from hf_quant_cache import CompressedTensorsCache

from ..families import FAMILIES, prompts, tiny_model
from ..generation import OURS, TOLERANCE, assert_ran, cache_of, error_against_uncached, generate

SINGLE = {"length": 40}  # Well past the tokens that stay exact.
PADDED = SINGLE | {"batch": 2, "padding": 3}
TOLERANCES = {"int8": TOLERANCE, "int8/int4": 0.22, "int4": 0.33}
# The column: the attention, the prompts, and the options of `generate`.
MODES = {
    "Default": (None, PADDED, {}),
    "`hf_quant_cache`": ("hf_quant_cache", PADDED, {}),
    "Eager": ("eager", PADDED, {}),
    "Sampling": ("hf_quant_cache", PADDED, {"do_sample": True, "num_return_sequences": 2}),
    "Beams": ("hf_quant_cache", PADDED, {"num_beams": 3, "num_return_sequences": 2}),
    "Prompt lookup": ("hf_quant_cache", SINGLE, {"prompt_lookup_num_tokens": 4}),
    "Assistant": ("hf_quant_cache", SINGLE, {}),
    "Fixed size": ("hf_quant_cache", PADDED, {"disable_compile": True}),
    "Chunked prefill": ("hf_quant_cache", PADDED, {"prefill_chunk_size": 12}),
    "Saved and resumed": ("hf_quant_cache", PADDED, {}),
}


def table():
    lines = (Path(__file__).parents[2] / "docs/support.md").read_text().splitlines()
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.count("|") > len(MODES)]
    return {(row[0], mode): cell for row in rows[2:] for mode, cell in zip(rows[0][1:], row[1:], strict=True)}


def test_the_table_covers_every_family_and_mode():
    assert set(table()) == {(family, mode) for family in FAMILIES for mode in MODES}


def prompts_for(family, length, **options):
    """Over more tokens, the tiny T5's attention is too flat for a wrong mask to show."""
    return prompts(family, length=12 if family == "T5" else length, **options)


def assistant_for(model, family):
    """Right now and then, so that drafts are both kept and taken back."""
    assistant = tiny_model(family if model.config.is_encoder_decoder else "Llama", device=model.device)
    assistant.get_output_embeddings().weight[::2] *= 0.5
    assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0.0)
    return assistant


CELLS = [
    (family, mode, code)
    for (family, mode), route in table().items()
    for code in TOLERANCES
    if route != "n/a" and (code != "int8/int4" or mode == "Default" or family in ("Llama", "Gemma 3"))
]


@pytest.mark.parametrize(("family", "mode", "code"), CELLS)
def test_cell(native, family, mode, code, tmp_path):
    attention, prompt_options, options = MODES[mode]
    settings = OURS | dict(zip(("dtype", "value_dtype"), code.split("/"), strict=False))
    settings |= {"max_cache_len": 60} if mode == "Fixed size" else {}
    model = tiny_model(family, attention, native.device)
    inputs = prompts_for(family, **prompt_options, device=native.device)
    if mode == "Assistant":
        options = {"assistant_model": assistant_for(model, family)}
        if family == "LLaVA":
            del inputs["pixel_values"]  # The assistant has no eyes.
    try:
        output = generate(model, inputs, settings, **options)
    except ValueError as error:
        if "not supported with stateful models" not in str(error):
            raise
        pytest.skip("this transformers refuses it with any cache")
    assert_ran(cache_of(output), native, table()[family, mode])
    assert getattr(cache_of(output), "cross_attention_cache", cache_of(output)).config._format == code
    assert error_against_uncached(tiny_model(family, "eager", native.device), inputs, output) < TOLERANCES[code]

    if mode == "Saved and resumed":
        start = generate(model, inputs, settings, steps=5)
        cache_of(start).save(tmp_path / "cache")
        cache = CompressedTensorsCache.load(tmp_path / "cache", native.device)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 5), value=1)
        options = {"suppress_tokens": [model.config.image_token_index]} if family == "LLaVA" else {}
        rest = generate(model, {"input_ids": start.sequences, "attention_mask": mask}, cache=cache, steps=9, **options)
        assert_ran(cache, native, table()[family, mode])
        assert torch.equal(rest.sequences, output.sequences)
        # A GPU sums experts in no fixed order, and the last bit of a query can tip its rounding to float16.
        tolerance = 1e-5 if native.device == "cpu" else 2e-3
        torch.testing.assert_close(torch.stack(rest.logits), torch.stack(output.logits[5:]), rtol=0, atol=tolerance)


@pytest.mark.parametrize("family", ["Llama", "Gemma 2", "Gemma 3n", "gpt-oss", "Qwen 3.5", "T5"])
@pytest.mark.parametrize("fault", ["ignores the mask", "misses a position"])
def test_the_tolerance_catches_a_kernel_that(family, fault, monkeypatch):
    from hf_quant_cache.ops import cpu

    attend = cpu.attend

    def faulty(store, span, query, mask, *others):
        if fault == "ignores the mask":
            return attend(store, span, query, None, *others)
        return attend(store, span._replace(end=span.end - 1), query, mask, *others)

    monkeypatch.setattr(cpu, "attend", faulty)
    model, inputs = tiny_model(family, "hf_quant_cache"), prompts_for(family, **PADDED)
    assert error_against_uncached(model, inputs, generate(model, inputs)) > 2 * TOLERANCE
