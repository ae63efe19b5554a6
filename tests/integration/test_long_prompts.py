"""`generate` reads a long prompt in steps by itself, where steps give what one pass does."""

import pytest
import torch

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache.integration import long_prompts

from ..families import IMAGE_TOKEN, prompts, tiny_model
from ..generation import OURS, TOLERANCE, assert_ran, cache_of, generate, logit_error, step_logits
from .test_cutting import built


@pytest.fixture
def short_limits(monkeypatch):
    monkeypatch.setattr(long_prompts, "EXACT_TOKENS", 200)
    monkeypatch.setattr(long_prompts, "STEP_TOKENS", 128)


def steps_of(model):
    """The sizes of its steps of several tokens, from now on."""
    sizes = []

    def record(_, args, inputs):
        given = inputs["inputs_embeds"] if inputs.get("input_ids") is None else inputs["input_ids"]
        sizes.extend([given.shape[1]] * (given.shape[1] > 1))

    model.register_forward_pre_hook(record, with_kwargs=True)
    return sizes


def first_error(model, inputs, output, **options):
    expected = generate(model, inputs, cache_config=None, steps=1, **options)
    return logit_error(output.logits[0], expected.logits[0])


def test_up_to_4096_tokens_keep_their_exact_logits_and_more_are_cut():
    steps = steps_of(model := tiny_model(num_hidden_layers=1))
    assert first_error(model, prompts(length=4096), generate(model, prompts(length=4096), steps=1)) == 0
    steps.clear()
    generate(model, prompts(length=4100), steps=1)
    assert steps == [1024] * 4 + [4]


@pytest.mark.parametrize("kind", ["Llama", "Gemma 4", "Qwen 3.5", "DeepSeek V3", "LongRoPE", "dynamic NTK", "Bamba"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=str)
def test_steps_give_what_one_pass_does(short_limits, kind, options):
    steps, inputs = steps_of(model := built(kind)), prompts(batch=2, length=300, padding=140)
    output = generate(model, inputs, steps=2, **options)
    assert steps == [128, 128, 44] and cache_of(output).get_seq_length() == 301
    assert first_error(model, inputs, output, **options) < 2 * TOLERANCE


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("Llama", {"prefill_chunk_size": 250}, [250, 50]),
        ("Llama", {"prefill_chunk_size": 10**9}, [300]),
        ("Llama", {"output_hidden_states": True}, [300]),
        ("Jamba", {}, [300]),
    ],
    ids=str,
)
def test_the_callers_choice_wins_and_some_prompts_must_stay_whole(short_limits, kind, options, expected):
    steps = steps_of(model := built(kind))
    generate(model, prompts(length=300), steps=2, **options)
    assert steps == expected


@pytest.mark.parametrize("options", [{"prompt_lookup_num_tokens": 3}, {"assistant_model": tiny_model(seed=1)}])
def test_drafting_cuts_its_prompt_too(short_limits, options):
    steps, inputs = steps_of(model := tiny_model()), prompts(length=300)
    output = generate(model, inputs, steps=6, **options)
    assert steps[:2] == [128, 128] and max(steps) == 128
    assert logit_error(step_logits(output), step_logits(generate(model, inputs, steps=6))) < TOLERANCE


def test_embeddings_and_a_kept_cache(short_limits, native):
    steps, inputs = steps_of(model := tiny_model(device=native.device)), prompts(length=700, device=native.device)
    embedded = {"inputs_embeds": model.get_input_embeddings()(inputs["input_ids"])}
    whole = generate(model, embedded, prefill_chunk_size=None if native.name == "cpu" else 128, steps=2)
    assert steps == [128] * 5 + [60] and first_error(model, inputs, whole) < TOLERANCE
    for start in (0, 150):  # The whole text, or only what is new.
        generate(
            model,
            prompts(length=150) | {"input_ids": inputs["input_ids"][:, :150]},
            cache=(cache := CompressedTensorsCache("int8")),
            steps=1,
        )
        steps.clear()
        output = generate(model, inputs | {"input_ids": inputs["input_ids"][:, start:]}, cache=cache, steps=2)
        assert steps == [128] * 4 + [38] and logit_error(output.logits[0], whole.logits[0]) < TOLERANCE
        assert_ran(cache, native)


def test_an_image_stays_in_the_first_step(short_limits):
    steps, inputs = steps_of(model := tiny_model("LLaVA")), prompts("LLaVA", length=400)
    inputs["input_ids"] = inputs["input_ids"].roll(138, 1)
    assert (inputs["input_ids"][0, 126:130] == IMAGE_TOKEN).all()
    output = generate(model, inputs, steps=2)
    assert steps == [256, 128, 16] and first_error(model, inputs, output) < TOLERANCE


def test_where_it_is_not_cut_unasked_a_prompt_that_runs_out_of_memory_is(short_limits, monkeypatch):
    monkeypatch.setenv("HF_QUANT_CACHE_BACKEND", "reference")
    steps, inputs = steps_of(model := tiny_model()), prompts(length=300)
    whole = generate(model, inputs, steps=1)

    def run_out(_, args):
        if args[0].shape[1] > 128:
            raise torch.OutOfMemoryError

    model.model.layers[1].mlp.register_forward_pre_hook(run_out)
    assert logit_error(generate(model, inputs, OURS, steps=1).logits[0], whole.logits[0]) < TOLERANCE
    assert steps == [300, 300, 128, 128, 44]
