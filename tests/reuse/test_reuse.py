"""A call goes on from the longest stored prefix, and from nothing else."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache

from hf_quant_cache import CompressedTensorsCache, PromptStore
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache._compat import HAS_INDEXED_LAYERS

from ..families import IMAGE_TOKEN, prompts, tiny_model
from ..generation import OURS, TOLERANCE, assert_ran, cache_of, generate, logit_error, step_logits
from ..integration.test_cutting import built
from ..integration.test_long_prompts import steps_of
from .asking import ask, padded, words

TEXT = words(300, 0)


def followed(text, count=30, seed=1):
    return torch.cat([text, words(count, seed)])


@pytest.mark.parametrize("settings", [OURS, {"dtype": "int4"}, {"dtype": "fp8"}, OURS | {"offloading": True}], ids=str)
def test_later_edited_and_regenerated_turns_read_only_what_is_new(native, settings):
    model, store = tiny_model(device=native.device), PromptStore()
    first = generate(model, padded(TEXT.to(native.device)), settings, prompt_store=store)
    assert torch.equal(step_logits(first), step_logits(generate(model, padded(TEXT.to(native.device)), settings)))
    steps, history = steps_of(model), first.sequences[0].cpu()
    for text, reused in ((followed(history), 313), (followed(TEXT[:150], 70), 150), (TEXT, 280), (words(99, 5), 0)):
        steps.clear()
        before, inputs = store.stats(), padded(text.to(native.device))
        output = generate(model, inputs, settings, prompt_store=store, steps=2)
        assert steps == [len(text) - reused]
        assert (store.stats().hits - before.hits, store.stats().reused_tokens - before.reused_tokens) == (
            reused > 0,
            reused,
        )
        tolerance = {"int4": 0.1, "fp8": 0.06}.get(settings.get("dtype"), TOLERANCE)
        assert logit_error(output.logits[0], model(**inputs).logits[:, -1]) < tolerance
        assert_ran(cache_of(output), native)


@pytest.mark.parametrize(
    ("kind", "regenerated", "edited"),
    [
        *((kind, 280, 0) for kind in ("Mistral", "Gemma 3", "Gemma 4", "Qwen 3.5", "Falcon-H1", "LFM2")),
        *((kind, 280, 100) for kind in ("DeepSeek V3", "BLOOM", "GPT-2", "LLaVA")),
    ],
)
def test_every_kind_of_layer_goes_on(kind, regenerated, edited):
    model, store, loose = built(kind), PromptStore(), {"tolerance": 3 * TOLERANCE}
    _, answered = ask(model, store, TEXT, steps=150 if kind == "Mistral" else 6, **loose)
    assert ask(model, store, followed(answered[0]), **loose)[0] == answered.shape[1] - 1
    assert ask(model, store, TEXT, **loose)[0] == regenerated
    assert ask(model, store, followed(TEXT[:-3], seed=2), **loose)[0] in (280, 297)  # A template drops its last tokens.
    assert ask(model, store, followed(TEXT[:100], seed=3), **loose)[0] == edited
    assert ask(model, store, followed(TEXT[:100], seed=5), **loose)[0] == 100  # It has learnt where texts part.


@pytest.mark.parametrize("kind", ["DeepSeek V3.2", "Qwen 4"] * HAS_INDEXED_LAYERS)
def test_a_sparse_index_is_kept_with_its_history(kind):
    model, store = tiny_model(kind), PromptStore()
    first = generate(model, padded(TEXT), prompt_store=store)
    inputs = padded(followed(first.sequences[0]))
    reused, kept = (
        generate(model, inputs, prompt_store=store, steps=1),
        generate(model, inputs, cache=cache_of(first), steps=1),
    )
    assert store.stats().reused_tokens == 313 and logit_error(reused.logits[0], kept.logits[0]) < 3 * TOLERANCE


@pytest.mark.parametrize("family", ["Llama", "Gemma 3", "Qwen 3.5"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True, "num_return_sequences": 2}], ids=str)
def test_each_row_of_a_padded_batch_has_its_own_prefix(family, options):
    model, store, texts = tiny_model(family), PromptStore(), [TEXT, words(170, 7)]
    reused, answered = ask(model, store, padded(*texts), tolerance=3 * TOLERANCE, **options)
    rows = [row[row != 0] for row in answered[:: len(answered) // 2]]
    inputs = padded(followed(rows[1]), words(90, 8), followed(rows[0], 40), more=5)
    later, _ = ask(model, store, inputs, tolerance=3 * TOLERANCE, **options)
    assert reused == 0 and later == (
        470 + 2 * 5 if "num_beams" not in options else 430 if family == "Qwen 3.5" else 470
    )


@pytest.mark.parametrize(
    ("settings", "options", "expected"),
    [
        (OURS | {"max_cache_len": 400}, {"disable_compile": True}, 305),
        (OURS | {"max_cache_memory": "1MiB"}, {}, 305),
        (OURS, {"prompt_lookup_num_tokens": 3}, 305),
        (OURS, {"prefill_chunk_size": 17}, 305),
        (None, {}, 305),
        (OURS, {"output_hidden_states": True}, 0),
    ],
    ids=str,
)
def test_other_ways_to_generate(settings, options, expected):
    model, store = tiny_model("Gemma 3"), PromptStore()
    history = generate(model, padded(TEXT), settings, steps=6, prompt_store=store, **options).sequences[0]
    assert ask(model, store, followed(history), settings or OURS, 2 * TOLERANCE, **options)[0] == expected


def test_a_cache_that_must_step_down_neither_takes_nor_leaves_pages():
    model, store = tiny_model(head_dim=64), PromptStore()
    ask(model, store, TEXT)
    before = store.stats()
    ask(model, store, followed(TEXT, 300), OURS | {"max_cache_memory": 300_000}, tolerance=0)
    assert store.stats() == before


def test_the_cache_that_comes_back_knows_its_text():
    model, store, cache = tiny_model(), PromptStore(), CompressedTensorsCache("int8")
    ask(model, store, TEXT)
    generate(model, padded(followed(TEXT)), cache=cache, prompt_store=store)
    edited = padded(followed(TEXT[:50], 200))
    assert store.stats().hits == 1
    assert logit_error(generate(model, edited, cache=cache).logits[0], generate(model, edited).logits[0]) < TOLERANCE


def with_positions(inputs):
    return inputs | {"position_ids": 3 * torch.arange(inputs["input_ids"].shape[1])[None]}


CHANGES = {
    "a weight": lambda model, inputs: (model.model.layers[0].input_layernorm.weight.mul_(1.5), inputs)[1],
    "a setting": lambda model, inputs: setattr(model.config, "rms_norm_eps", 0.5) or inputs,
    "the dtype": lambda model, inputs: model.bfloat16() and inputs,
    "an adapter": lambda model, inputs: model.add_adapter(lora()) or (model.eval() and inputs),
    "positions": lambda model, inputs: with_positions(inputs),
    "a mask": lambda model, inputs: inputs | {"attention_mask": (torch.arange(300) != 5).long()[None]},
    "the first token": lambda model, inputs: padded(torch.cat([TEXT[1:2], TEXT[1:]])),
    "training": lambda model, inputs: model.train() and inputs,
}


def lora():
    from peft import LoraConfig

    return LoraConfig(target_modules=["k_proj"], init_lora_weights=False)


@pytest.mark.parametrize("change", CHANGES)
def test_whatever_shapes_the_states_is_part_of_the_key(change):
    model, store = tiny_model(), PromptStore()
    ask(model, store, TEXT)
    assert ask(model, store, CHANGES[change](model, padded(TEXT)), tolerance=0)[0] == 0


def test_formats_scales_and_users_are_kept_apart():
    model, store = tiny_model(), PromptStore()
    static = [Config("int8", [[scale]] * 2, [[scale]] * 2) for scale in (0.04, 0.05)]
    askers = [
        *((store, each) for each in ("int8", "int4", *static)),
        *((store._apart(key), OURS) for key in (b"a", b"b")),
    ]
    for expected in (0, 280):
        assert [ask(model, view, TEXT, each, tolerance=1)[0] for view, each in askers] == [expected] * 6
    assert store.stats().hits == 6 and askers[-1][0].stats().hits == 1


def test_embeddings_and_own_positions_are_keyed():
    model, store = tiny_model(), PromptStore()
    embeddings = model.get_input_embeddings()(TEXT[None])
    changed = torch.cat([embeddings[:, :200], 1.001 * embeddings[:, 200:]], 1)
    assert [ask(model, store, {"inputs_embeds": each})[0] for each in (embeddings, embeddings, changed)] == [
        0,
        280,
        200,
    ]
    _, answered = ask(model, store, with_positions(padded(TEXT)))
    assert ask(model, store, with_positions(padded(followed(answered[0]))))[0] == 300  # The answer went on in ones.


def test_an_image_is_reused_whole_and_only_if_it_is_the_same():
    model, store, inputs = tiny_model("LLaVA"), PromptStore(), prompts("LLaVA", length=300)
    inputs["input_ids"] = inputs["input_ids"].roll(112, 1)
    assert (inputs["input_ids"][0, 100:104] == IMAGE_TOKEN).all()
    other = inputs | {"pixel_values": -inputs["pixel_values"]}
    short = inputs | padded(inputs["input_ids"][0, :122])
    assert [ask(model, store, each)[0] for each in (inputs, inputs, other, short)] == [0, 280, 100, 100]


@pytest.mark.parametrize("kind", ["LongRoPE", "Jamba", "prefix tuning", "T5"])
def test_where_steps_differ_from_one_pass_nothing_is_reused(kind):
    model, store = built(kind), PromptStore()
    for text in (TEXT[:100], TEXT):  # LongRoPE has other frequencies past 110.
        output = model.generate(**padded(text), max_new_tokens=2, prompt_store=store)
        assert torch.equal(output, model.generate(**padded(text), max_new_tokens=2, cache_config="int8"))
    assert store.stats().hits == 0


def test_a_shared_prefix_is_held_once():
    model, store, system, sizes = tiny_model(head_dim=64), PromptStore(), words(4000, 0), []
    for chat in range(20):
        generate(model, padded(followed(system, 24, chat + 1)), steps=8, prompt_store=store)
        sizes.append(store.stats().memory_bytes)
    assert store.stats().hits == 19 and sizes[-1] < 1.35 * sizes[0]


def test_the_least_recently_used_goes_first_and_a_prompt_too_large_evicts_nothing():
    model, texts = tiny_model(), [words(200, seed) for seed in range(4)]
    ask(model, probe := PromptStore(), texts[0])
    store = PromptStore(limit := int(3.05 * probe.stats().memory_bytes))
    reused = [ask(model, store, text)[0] for text in (*texts[:3], texts[0], words(900, 9), texts[3])]
    assert reused == [0, 0, 0, 180, 0, 0] and 0.9 * limit < store.stats().memory_bytes <= limit
    assert [ask(model, store, texts[index])[0] for index in (0, 2, 1)] == [180, 180, 0]


def test_a_failed_call_loses_nothing():
    model, store = tiny_model(), PromptStore()
    ask(model, store, TEXT)
    with pytest.raises(ZeroDivisionError):
        generate(model, padded(followed(TEXT)), prompt_store=store, logits_processor=[lambda *_: 1 / 0])
    assert ask(model, store, followed(followed(TEXT)))[0] == 330


def test_threads_share_a_store_that_keeps_evicting():
    model, store = tiny_model(), PromptStore(90_000)

    def chat(seed):
        for turn in range(5):
            text = followed(TEXT[: 60 * (1 + (seed + turn) % 4)], 40, seed)
            output = generate(model, padded(text), steps=2, prompt_store=store)
            assert logit_error(output.logits[0], model(text[None]).logits[:, -1]) < TOLERANCE
            assert store.stats().memory_bytes <= 90_000

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(chat, range(1, 5)))
    assert store.stats().hits > 10


@pytest.mark.parametrize(("family", "seed"), [("Llama", 0), ("Gemma 3", 1), ("Qwen 3.5", 2)])
def test_branching_chats_evictions_and_restarts_agree_with_no_store(family, seed, tmp_path):
    model, chance, histories, hits = tiny_model(family), random.Random(seed), [TEXT[:130]], 0
    store = PromptStore(120_000, tmp_path, 400_000)
    for turn in range(30):
        history = chance.choice(histories[-6:])
        kept = chance.choice([len(history), len(history), len(history) - 8, chance.randrange(1, len(history))])
        text = followed(history[: min(kept, 500)], chance.choice([1, 5, 40, 130]), turn)
        reused, answered = ask(model, store, text, tolerance=3 * TOLERANCE, steps=chance.choice([2, 9]))
        histories, hits = [*histories, answered[0]], hits + (reused > 0)
        assert store.stats().memory_bytes <= 120_000
        assert store.stats().disk_bytes <= sum(file.stat().st_size for file in tmp_path.iterdir()) <= 400_000
        if chance.random() < 0.25:
            store = PromptStore(chance.choice([0, 120_000]), tmp_path, 400_000)
    assert hits >= 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_store": "2GiB"}, "must be a PromptStore"),
        ({"cache_implementation": "static"}, "contradicts|another cache"),
        ({"past_key_values": DynamicCache()}, "another cache"),
        ({"cache_implementation": "paged"}, "Continuous batching"),
        ({"use_cache": False}, "use_cache"),
    ],
    ids=str,
)
def test_bad_calls_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        tiny_model().generate(TEXT[None], max_new_tokens=1, **{"prompt_store": PromptStore()} | options)
