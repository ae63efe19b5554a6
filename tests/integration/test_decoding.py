"""Formats, dtypes, backends and ways of using one cache, through whole models."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache._compat import CACHE_ARGUMENT
from hf_quant_cache.formats import CODE_TYPES, MODEL_DTYPES

from ..families import PROMPT, prompts, tiny_model
from ..generation import OURS, TOLERANCE, assert_ran, cache_of, error_against_uncached, generate, logit_error


def forward(model, ids, cache, **options):
    return model(ids, **{CACHE_ARGUMENT: cache}, **options).logits


def text(ids):
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


@pytest.mark.parametrize("fused", [True, False])
def test_every_backend_runs_a_whole_generate(backend, fused):
    # One sequence, one KV head and one step, since Triton's interpreter takes seconds for each.
    model = tiny_model("Gemma 3", device=backend.device, num_key_value_heads=1)
    inputs = prompts(padding=3, device=backend.device)
    output = generate(model, inputs, OURS | {"fused_attention": fused}, steps=2)
    stats = cache_of(output).stats()
    assert (stats.fused_calls, stats.dequantized_calls) == ((2, 0) if fused else (0, 2))
    assert stats.backend == backend.name
    assert error_against_uncached(model, inputs, output) < TOLERANCE


@pytest.mark.parametrize("dtype", MODEL_DTYPES)
@pytest.mark.parametrize(("code", "tolerance"), [("int8", 1), ("fp8", 5.5), ("fp8_e5m2", 9)])
def test_formats_and_model_dtypes(native, code, tolerance, dtype):
    model, inputs = tiny_model(device=native.device, dtype=dtype), prompts(batch=2, padding=3, device=native.device)
    output = generate(model, inputs, Config.dynamic(code))
    assert_ran(cache_of(output), native)
    assert error_against_uncached(model, inputs, output) < tolerance * TOLERANCE + 1.5 * torch.finfo(dtype).eps
    codes = cache_of(output)._quantized_value_cache[-1]
    assert (codes.dtype, codes.shape) == (CODE_TYPES[code].dtype, (2, 2, PROMPT + 13, 16))


@pytest.mark.parametrize("width", [80, 256, 512])
def test_head_sizes(native, width):
    model, inputs = tiny_model(device=native.device, head_dim=width), prompts(device=native.device)
    output = generate(model, inputs, steps=4)
    assert_ran(cache_of(output), native)
    assert error_against_uncached(model, inputs, output) < TOLERANCE


@pytest.mark.parametrize("max_cache_len", [None, 700])
@pytest.mark.parametrize("family", ["Llama", "Gemma 3"])
def test_steps_of_any_length_are_fused_and_causal(native, family, max_cache_len):
    model = tiny_model(family, device=native.device)
    steps = [150, 2, 16, 17, 1, 400, 7]
    ids = prompts(length=sum(steps), device=native.device)["input_ids"]
    cache = CompressedTensorsCache(Config.dynamic(model_config=model.config), max_cache_len)
    logits = torch.cat([forward(model, chunk, cache) for chunk in ids.split(steps, 1)], 1)
    assert logit_error(logits, model(ids).logits) < TOLERANCE
    assert (cache.stats().fused_calls, cache.stats().dequantized_calls) == (6 * 2, 0)


def test_the_prompt_is_exact(native):
    model, ids = tiny_model(device=native.device), prompts(device=native.device)["input_ids"]
    assert torch.equal(forward(model, ids, CompressedTensorsCache(Config.dynamic())), model(ids).logits)


@pytest.mark.parametrize("family", ["Llama", "Gemma 3"])
@pytest.mark.parametrize("options", [{}, {"max_cache_len": 160}, {"offloading": True}])
def test_turns_of_a_chat_and_a_copied_prefix(native, family, options):
    model, turn = tiny_model(family, device=native.device), prompts(device=native.device)["input_ids"]
    prefix = CompressedTensorsCache(Config.dynamic(), **options)  # It knows nothing of the windows.
    with torch.inference_mode():
        forward(model, turn, prefix)
    before = prefix.layers[1].values
    for question in (turn[:, :5], turn[:, -8:]):
        cache, ids = copy.deepcopy(prefix), turn
        for _ in range(2):
            inputs = text(torch.cat([ids, question], 1))
            output = generate(model, inputs, cache=cache, steps=6, disable_compile=True)
            assert error_against_uncached(model, inputs, output) < TOLERANCE
            ids = output.sequences
        assert_ran(cache, native)
    assert torch.equal(prefix.layers[1].values, before)


def test_streaming(native):
    class Collector(list):
        def put(self, tokens):
            self.extend(tokens.flatten().tolist())

        def end(self):
            pass

    streamer = Collector()
    output = generate(tiny_model(device=native.device), prompts(device=native.device), streamer=streamer)
    assert streamer == output.sequences[0].tolist()
    assert_ran(cache_of(output), native)


def test_two_threads_on_one_model(native):
    model = tiny_model(device=native.device)
    inputs = [prompts(length=length, device=native.device) for length in (PROMPT, 600)]
    alone = [generate(model, each, steps=40) for each in inputs]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda each: generate(model, each, steps=40), inputs))
    for output, expected in zip(together, alone, strict=True):
        assert torch.equal(torch.stack(output.logits), torch.stack(expected.logits))
        assert cache_of(output).stats() == cache_of(expected).stats()
        assert_ran(cache_of(output), native)


def test_peft_adapter(native):
    from peft import LoraConfig, get_peft_model

    adapter = LoraConfig(task_type="CAUSAL_LM", target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    model, inputs = get_peft_model(tiny_model(device=native.device), adapter).eval(), prompts(device=native.device)
    options = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(**inputs, cache_implementation="quantized", cache_config=Config.dynamic(), **options)
    assert_ran(cache_of(output), native)
    assert error_against_uncached(model, inputs, output) < TOLERANCE


@pytest.mark.parametrize(
    ("first", "second", "backends"), [("cpu", "disk", "cpu"), pytest.param(0, "cpu", "triton", marks=pytest.mark.gpu)]
)
def test_device_map(tmp_path, first, second, backends):
    tiny_model().save_pretrained(tmp_path)
    device_map = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm"], first)
    device_map |= {"model.layers.1": second, "lm_head": first}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map, offload_folder=tmp_path / "offload")
    inputs = prompts(device=model.device)
    output = generate(model, inputs, num_beams=2)
    assert (cache_of(output).stats().backend, cache_of(output).stats().fused_calls) == (backends, 26)
    assert error_against_uncached(model, inputs, output) < TOLERANCE


@pytest.mark.gpu
def test_layers_that_compute_on_different_devices():
    cache, states = CompressedTensorsCache(Config.dynamic()), torch.randn(2, 2, 5, 16)
    for layer, device in enumerate(["cuda", "cpu"]):
        cache.update(states.to(device), states.to(device), layer)
    cache.reorder_cache(torch.tensor([1, 0], device="cuda"))
    assert cache.stats().backend == "cpu+triton"
    assert torch.equal(cache.layers[0].keys.cpu(), cache.layers[1].keys)


def test_gradients_may_be_enabled_but_are_never_silently_wrong():
    model, ids = tiny_model().requires_grad_(), prompts()["input_ids"]
    cache = CompressedTensorsCache(Config.dynamic())
    forward(model, ids[:, :-1], cache)
    logits = forward(model, ids[:, -1:], cache)
    assert cache.stats().fused_calls == 2
    with pytest.raises(ValueError, match="no gradient"):
        logits.sum().backward()
