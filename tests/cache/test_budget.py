"""`max_cache_memory`: the budget holds at every moment, layers step down to fit, and nothing is dropped unasked."""

import copy
import random
import re
from contextlib import nullcontext, suppress
from dataclasses import replace

import pytest
import torch

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache._compat import CACHE_ARGUMENT
from hf_quant_cache.storage import budget as budgets
from hf_quant_cache.storage import pool
from hf_quant_cache.storage.making_room import CacheFullError

from ..families import prompts, tiny_model
from ..generation import OURS, assert_ran, cache_of, error_against_uncached, generate, logit_error, step_logits
from .test_sharing import bytes_alive

DEEP = {"num_hidden_layers": 4, "head_dim": 64}
WIDE = {"Llama": {"head_dim": 64}, "Gemma 3": {"head_dim": 64}, "T5": {"d_kv": 64}}  # Narrow heads gain little.
IDS = prompts(batch=2, length=2000)["input_ids"]


def fed(model, cache, ids, step=None):
    with torch.no_grad():
        for part in ids.split(step or ids.shape[1], 1):
            model(part.to(model.device), **{CACHE_ARGUMENT: cache})
    return cache


def size_of(model, config, tokens, batch=1):
    return fed(model, CompressedTensorsCache(config), IDS[:batch, :tokens]).stats().allocated_bytes


def dtypes(cache):
    return list(cache.stats().layer_dtypes.values())


def history(cache):
    return [side.clone() for layer in cache._quantized_layers() for side in (layer.keys, layer.values)]


@pytest.fixture
def peaks(monkeypatch):
    """Of each budget, the most that it has held after any change to a pool."""
    seen, known = {}, []
    construct = budgets.Budget.__init__
    monkeypatch.setattr(budgets.Budget, "__init__", lambda self, *args: known.append(self) or construct(self, *args))

    def looking(change):
        def change_and_look(*args, **kwargs):
            change(*args, **kwargs)
            seen.update({budget: max(seen.get(budget, 0), budget.allocated()) for budget in known})

        return change_and_look

    monkeypatch.setattr(pool.Pool, "fit", looking(pool.Pool.fit))
    monkeypatch.setattr(pool.Pool, "add_layer", looking(pool.Pool.add_layer))
    yield seen
    assert seen and all(peak <= budget.limit for budget, peak in seen.items())


def test_layers_step_down_one_at_a_time_and_then_the_error_says_what_fits(native, peaks):
    model = tiny_model(device=native.device, **DEEP)
    cache, stages = CompressedTensorsCache("int8", max_cache_memory=800_000), []
    with pytest.raises(ValueError, match=r"budget is 781.2 KiB \(800,000 bytes\).* even in int3") as error:
        for part in IDS[:1].split(16, 1):
            before = history(cache) if cache.layers else None
            stages.append(tuple(dtypes(fed(model, cache, part))))
            assert bytes_alive(cache) <= cache.stats().allocated_bytes <= 800_000
    stages = ["".join(name[3] for name in stage) for stage in dict.fromkeys(stages)]
    assert (stages[0], stages[-1]) == ("8888", "3333") and len(stages) >= 6
    assert all(list(stage) == sorted(stage, reverse=True) and not {"8", "3"} <= set(stage) for stage in stages)
    assert cache.stats().allocated_bytes >= 0.9 * 800_000
    assert f"It holds {cache.get_seq_length():,} tokens" in str(error.value)
    assert int(re.findall(r"([\d,]+) bytes", str(error.value))[1].replace(",", "")) > 800_000
    assert all(map(torch.equal, history(cache), before))
    cache.crop(-100)
    assert_ran(fed(model, cache, IDS[:1, :50], 10), native)


@pytest.mark.parametrize("start", ["int8", "int8/int4", "fp8", "static", "balanced"])
def test_a_layer_that_has_stepped_down_is_about_as_good_as_one_that_began_there(native, start):
    model, scales = tiny_model(device=native.device, **DEEP), [[0.04, 0.04]] * 4
    config = Config("int8", scales, scales) if start == "static" else Config.dynamic(start.replace("balanced", "int8"))
    if start == "balanced":
        factors = torch.linspace(0.7, 1.4, 64).expand(4, 2, 64).tolist()
        config = replace(config, key_balance=factors, value_balance=factors)
    limit = size_of(model, "int4", 900) + 5_000
    stepped = fed(model, CompressedTensorsCache(config, max_cache_memory=limit, min_dtype="int4"), IDS[:1, :896], 64)
    assert dtypes(stepped) == ["int4"] * 4
    direct, ids = fed(model, CompressedTensorsCache("int4"), IDS[:1, :896], 64), IDS[:1, :912].to(native.device)
    errors = [
        logit_error(model(ids[:, 896:], **{CACHE_ARGUMENT: cache}).logits, model(ids).logits[:, 896:], torch.mean)
        for cache in (stepped, direct)
    ]
    assert errors[0] < 1.25 * errors[1]
    assert_ran(stepped, native)


def test_generate_starts_in_the_formats_that_the_prompt_needs_and_rounds_nothing_twice(peaks):
    model, inputs = tiny_model(**DEEP), prompts(length=900)
    settings = OURS | {"max_cache_memory": int(0.8 * size_of(model, "int8", 900))}
    output = generate(model, inputs, settings, min_new_tokens=0, max_new_tokens=100_000, max_time=0)
    assert dtypes(cache_of(output)) == ["int8", "int8", "int4", "int4"]
    direct = generate(model, inputs, Config.dynamic("int8", layer_dtypes={2: "int4", 3: "int4"}), steps=1)
    assert all(map(torch.equal, history(cache_of(output)), history(cache_of(direct))))


def test_the_least_sensitive_layers_go_first():
    model = tiny_model(**DEEP)
    config = replace(Config.dynamic("int8"), layer_sensitivity=[0.1, 5.0, 0.2, 3.0])
    cache = CompressedTensorsCache(config, max_cache_memory=int(0.8 * size_of(model, "int8", 900)))
    assert dtypes(fed(model, cache, IDS[:1, :900])) == ["int4", "int8", "int4", "int8"]


def test_a_prompt_that_cannot_fit_is_refused_before_any_work_and_int2_lowers_the_floor():
    model, calls = tiny_model(**DEEP), []
    model.model.embed_tokens.register_forward_hook(lambda *_: calls.append(1))
    settings = OURS | {"max_cache_memory": size_of(model, "int2", 1000) + 5_000}
    calls.clear()
    with pytest.raises(ValueError, match=r'900 tokens need .* It holds \d+ tokens.*min_dtype="int2".*evict=True'):
        generate(model, prompts(length=900), settings)
    assert not calls
    assert "int2" in dtypes(cache_of(generate(model, prompts(length=900), settings | {"min_dtype": "int2"})))


@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("Llama", {}, {"num_beams": 3}),
        ("Llama", {}, {"do_sample": True, "num_return_sequences": 3}),
        ("Llama", {}, {"prefill_chunk_size": 100}),
        ("Llama", {"offloading": True}, {}),
        ("Llama", {"max_cache_len": 600}, {"disable_compile": True}),
        ("Gemma 3", {}, {"num_beams": 2}),
        ("Gemma 4", {}, {}),
        ("Qwen 3.5", {}, {}),
        ("DeepSeek V3", {}, {}),
        ("T5", {}, {}),
    ],
    ids=str,
)
def test_every_kind_of_cache_keeps_to_a_budget_that_int8_would_pass(family, settings, options, peaks):
    model, inputs = tiny_model(family, **WIDE.get(family, {})), prompts(family, batch=2, length=500, padding=70)

    def run(more):
        output = generate(model, inputs, OURS | settings | more, steps=80, **options)
        return output, getattr(cache_of(output), "self_attention_cache", cache_of(output))

    (free, roomy), (floor, _) = run({"max_cache_memory": "1GiB"}), run({"dtype": "int3"})
    output, cache = run({"max_cache_memory": (limit := int(0.85 * max(peaks.values())))})
    assert set(dtypes(roomy)) == {"int8"} and cache._owners.budget.bits
    assert cache.stats().allocated_bytes <= limit
    errors = [error_against_uncached(model, inputs, each, torch.mean) for each in (free, output, floor)]
    assert errors == sorted(errors)


def test_a_budget_that_is_never_reached_changes_no_logit():
    model, inputs = tiny_model("Gemma 3"), prompts(batch=2, length=300, padding=9)
    outputs = [generate(model, inputs, OURS | more, steps=70) for more in ({}, {"max_cache_memory": "1GB"})]
    assert torch.equal(*map(step_logits, outputs))


def test_forks_and_stacks_share_one_budget_and_step_down_together(peaks):
    model = tiny_model(**DEEP)
    limit = int(1.3 * size_of(model, "int8", 600))
    document = fed(model, CompressedTensorsCache("int8", max_cache_memory=limit), IDS[:1, :600])
    before, forks = history(document), []
    with pytest.raises(ValueError, match="budget"):
        for _ in range(100):
            forks.append(fed(model, document.fork(), IDS[1:, :70]))
            assert bytes_alive(document, *forks) <= forks[-1].stats().allocated_bytes <= limit
    assert len(forks) > 3 and dtypes(document) == ["int3"] * 4
    for now, earlier in zip(history(document), before, strict=True):
        assert ((now - earlier).norm(dim=-1) < 0.36 * earlier.norm(dim=-1)).all()
    del forks[2:]
    assert fed(model, CompressedTensorsCache.stack(forks), IDS[:, :5]).get_seq_length() == 675


def test_a_cache_that_has_stepped_down_saves_copies_crops_and_starts_anew(tmp_path):
    model = tiny_model(**DEEP)
    limit = int(0.8 * size_of(model, "int8", 900))
    cache = fed(model, CompressedTensorsCache("int8", max_cache_memory=limit), IDS[:1, :900], 100)
    cache.save(tmp_path / "cache")
    twins = [CompressedTensorsCache.load(tmp_path / "cache"), copy.deepcopy(cache), cache]
    for twin in twins:
        assert dtypes(twin) == ["int8", "int8", "int4", "int4"]
        twin.crop(-30)
        assert fed(model, twin, IDS[:1, 870:1200], 55).stats().allocated_bytes <= limit
        assert all(map(torch.equal, history(twin), history(twins[0])))
    cache.reset()
    assert dtypes(fed(model, cache, IDS[:1, :100])) == ["int8"] * 4


def test_an_interrupt_while_a_layer_steps_down_loses_nothing(monkeypatch):
    model = tiny_model(**DEEP)
    cache = fed(model, CompressedTensorsCache("int8", max_cache_memory=size_of(model, "int8", 640)), IDS[:1, :500])
    before = history(cache)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            "hf_quant_cache.storage.lowering._exact_rows", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt)
        )
        fed(model, cache, IDS[:1, 500:800])
    assert all(map(torch.equal, history(cache), before))
    assert "int4" in dtypes(fed(model, cache, IDS[:1, 500:800]))


@pytest.mark.parametrize(("size", "expected"), [("2GiB", 2**31), ("500MB", 5 * 10**8), ("65536", 2**16), (70_000,) * 2])
def test_sizes_are_read_as_transformers_reads_them(size, expected):
    assert CompressedTensorsCache("int8", max_cache_memory=size)._owners.budget.limit == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"max_cache_memory": size}, "such as") for size in ("lots", "", "-1GiB", "infGB", -5, 1.5, True, [1])),
        ({"max_cache_memory": 100}, "too small for one page per layer"),
        ({"max_cache_memory": "1GiB", "min_dtype": "fp8"}, "`min_dtype` must be one of"),
        ({"max_cache_memory": "1GiB", "evict": "yes"}, "True or False"),
        ({"evict": True}, "`evict` needs `max_cache_memory`"),
        ({"evict": True, "max_cache_memory": "1GiB", "max_cache_len": 9}, "leave out `max_cache_len`"),
    ],
    ids=str,
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        CompressedTensorsCache("int8", **options)


@torch.no_grad()
@pytest.mark.parametrize("options", [{}, {"evict": True}, {"offloading": True}, {"max_cache_len": 700}], ids=str)
@pytest.mark.parametrize("seed", range(2))
def test_any_sequence_of_operations_keeps_to_the_budget_and_loses_nothing(options, seed, peaks):
    chance, layers = random.Random(seed), [["full_attention", None, 1], ["sliding_attention", 70, 1]] * 2
    torch.manual_seed(seed)
    config = Config(chance.choice(["int8", "fp8"]), layers=layers)
    held = [[CompressedTensorsCache(config, max_cache_memory=700_000, **options), torch.empty(1, 2, 0, 64)]]

    def step(cache, states):
        new = torch.randn(len(states), 2, chance.choice([1, 16, 70, 200]), 64)
        if states.shape[2] + new.shape[2] > options.get("max_cache_len", 10**6):
            return states
        with nullcontext() if options.get("evict") and states.shape[2] else cache._one_call():
            for layer in range(4):
                cache.update(new, -new, layer)
        return torch.cat([states, new], 2)

    def fork(cache, states):
        held.append([cache.fork(), states])
        return states

    def select(cache, states):
        rows = torch.tensor(chance.choices(range(len(states)), k=chance.randint(1, 3)))
        cache.batch_select_indices(rows)
        return states[rows]

    def crop(cache, states):
        tokens = chance.randint(1, 60)
        if tokens >= states.shape[2] or not cache._can_crop(tokens):
            return states
        cache.crop(-tokens)
        return states[:, :, :-tokens]

    def drop(cache, states):
        cache.reset()
        return torch.empty(1, 2, 0, 64)

    for _ in range(60):
        each = chance.choice(held)
        with suppress(CacheFullError):
            each[1] = chance.choices(
                [step, fork, select, crop, drop], [9, 2, 2, 2, 1] if each[1].shape[2] else [1, 0, 0, 0, 0]
            )[0](*each)
        del held[:-3]
        assert bytes_alive(*(cache for cache, states in held if states.shape[2])) <= 700_000
        for cache, states in held:
            assert cache.get_seq_length() == states.shape[2]
            for layer in cache.layers if states.shape[2] else ():
                newest = min(layer.keys.shape[2] - 64 * bool(layer.sequences.evicted), 60)
                ours, theirs = (each[:, :, each.shape[2] - newest :] for each in (layer.values, -states))
                assert ((ours - theirs).norm(dim=-1) < 0.4 * theirs.norm(dim=-1)).all()
    assert max(peaks.values()) > 0.8 * 700_000
