"""The fixed-size cache under `torch.compile` and in CUDA graphs."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import CompileConfig

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache._compat import CACHE_ARGUMENT

from ..families import PROMPT, prompts, tiny_model
from ..generation import OURS, TOLERANCE, assert_ran, cache_of, error_against_uncached, generate, logit_error, route_of


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def started(family, device, max_cache_len, attention=None, length=PROMPT + 20, **options):
    """A model, a cache that holds the first `PROMPT` of some tokens, those tokens, and a function for one step."""
    model, ids = tiny_model(family, attention, device), prompts(length=length, device=device)["input_ids"]
    cache = CompressedTensorsCache(Config.dynamic(model_config=model.config), max_cache_len, **options)

    def step(tokens):
        return model(tokens, **{CACHE_ARGUMENT: cache}).logits

    step(ids[:, :PROMPT])
    return model, cache, ids, step


def addresses(cache):
    return [tensor.data_ptr() for layer in cache._quantized_layers() for tensor in layer.sequences.tensors()]


@pytest.mark.parametrize(
    ("family", "attention", "route"),
    [
        ("Llama", None, "fused"),
        ("gpt-oss", None, "fused"),
        ("DeepSeek V3", None, "fused"),
        ("DiffLlama", None, "dequantized"),
        ("Gemma 3n", None, "fused"),
        ("Gemma 2", "hf_quant_cache", "fused"),
    ],
)
def test_one_graph_serves_every_length(native, family, attention, route):
    model, cache, ids, step = started(family, native.device, 300, attention, length=200)  # The windows slide.
    counter, before = CompileCounterWithBackend("aot_eager"), addresses(cache)
    compiled = torch.compile(step, fullgraph=True, backend=counter)
    logits = torch.cat([compiled(token.clone()) for token in ids[:, PROMPT:].split(1, 1)], 1)
    assert counter.frame_count == 1
    assert addresses(cache) == before
    assert cache.get_seq_length() == 200
    assert_ran(cache, native, route)
    assert logit_error(logits, model(ids).logits[:, PROMPT:]) < (0.023 if family == "gpt-oss" else TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("value_dtype", ["int4", "int8"])
def test_a_compiled_int4_step_gives_what_an_eager_one_does(native, value_dtype):
    model, ids = tiny_model("Gemma 3", device=native.device), prompts(length=120, device=native.device)["input_ids"]
    logits = []
    for step in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        cache = CompressedTensorsCache(Config.dynamic("int4", model.config, value_dtype=value_dtype), 120)
        model(ids[:, :PROMPT], **{CACHE_ARGUMENT: cache})
        logits += [
            torch.cat(
                [step(token.clone(), **{CACHE_ARGUMENT: cache}).logits for token in ids[:, PROMPT:].split(1, 1)], 1
            )
        ]
        assert_ran(cache, native)
    assert logit_error(*logits) < TOLERANCE / 4


@pytest.mark.slow
def test_inductor_appends_in_place_and_drops_the_float_history(native):
    from torch._inductor.utils import run_and_get_code

    model, cache, ids, step = started("Llama", native.device, 1024)
    logits, (code,) = run_and_get_code(torch.compile(step, fullgraph=True), ids[:, PROMPT : PROMPT + 1])
    assert code.count("hf_quant_cache.attend.default(") == 2
    assert "hf_quant_cache.read" not in code
    assert not [line for line in code.splitlines() if "empty_strided" in line and "torch.uint8" in line]
    assert logit_error(logits, model(ids).logits[:, PROMPT : PROMPT + 1]) < TOLERANCE
    assert cache.stats().fused_calls == 2


@pytest.mark.parametrize("family", ["Gemma 3", "T5"])
def test_generate_compiles_its_steps(native, family):
    model, inputs = tiny_model(family, device=native.device), prompts(family, 2, padding=3, device=native.device)
    # On a GPU, as users get it: Inductor with CUDA graphs.
    config = CompileConfig(fullgraph=True, **({"backend": "aot_eager", "mode": None} if native.name == "cpu" else {}))
    config._compile_all_devices = True
    for _ in range(2):
        output = generate(model, inputs, OURS | {"max_cache_len": 128}, compile_config=config)
        cache = getattr(cache_of(output), "self_attention_cache", cache_of(output))
        assert cache.layers[0].routes.on_device.tolist() == [13, 0]
        assert_ran(cache_of(output), native)
        assert error_against_uncached(model, inputs, output) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("start", ["empty", "loaded"])
def test_a_graph_can_take_the_caches_memory_and_long_steps(native, start, tmp_path):
    model, cache, ids, _ = started("Gemma 3", native.device, 400, length=400)
    cache.save(tmp_path / "cache")
    cache = CompressedTensorsCache.load(tmp_path / "cache", native.device)
    cache = cache if start == "loaded" else CompressedTensorsCache(cache.config, 400)
    compiled, first = torch.compile(model, fullgraph=True, backend="eager"), cache.get_seq_length()
    logits = [compiled(chunk, **{CACHE_ARGUMENT: cache}).logits for chunk in ids[:, first : first + 300].split(150, 1)]
    assert logit_error(torch.cat(logits, 1), model(ids).logits[:, first : first + 300]) < TOLERANCE
    assert_ran(cache, native)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "route"), [("Llama", "fused"), ("DiffLlama", "dequantized")])
@torch.no_grad()  # So that a new token waits for the kernel to store it.
def test_a_growing_cache_works_in_a_compiled_model(family, route):
    model, cache, ids, step = started(family, "cpu", None)
    compiled = torch.compile(step, backend="eager")
    logits = torch.cat([compiled(token) for token in ids[:, PROMPT : PROMPT + 2].split(1, 1)], 1)
    assert logit_error(logits, model(ids).logits[:, PROMPT : PROMPT + 2]) < TOLERANCE
    assert (route_of(cache), cache.stats().fused_calls + cache.stats().dequantized_calls) == (route, 4)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_step_past_the_end_raises_and_writes_nothing(compiler):
    _, cache, ids, step = started("Gemma 3", "cpu", PROMPT + 1)
    compiled = torch.compile(step, fullgraph=True, backend=compiler)
    compiled(ids[:, :1])
    before = [layer.keys for layer in cache.layers]
    with pytest.raises(RuntimeError, match="max_cache_len"):
        compiled(ids[:, :1])
    assert cache.get_seq_length() == PROMPT + 1
    assert all(torch.equal(layer.keys, keys) for layer, keys in zip(cache.layers, before, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("max_cache_len", [None, 200])
def test_an_interrupted_compiled_step_is_taken_back(max_cache_len):
    @torch.compiler.disable
    def interrupt(*_):
        raise KeyboardInterrupt

    model, cache, ids, step = started("Llama", "cpu", max_cache_len)
    compiled = torch.compile(step, backend="eager")
    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        compiled(ids[:, PROMPT:])
    for take in (compiled, step):
        assert logit_error(take(ids[:, PROMPT:]), model(ids).logits[:, PROMPT:]) < TOLERANCE
        cache.crop(-20)


@pytest.mark.slow
@pytest.mark.parametrize("max_cache_len", [None, 200])
def test_a_compiled_prompt_keeps_the_tokens_after_its_padding_exact(max_cache_len):
    model, inputs = tiny_model(num_hidden_layers=1), prompts(batch=2, padding=40)
    cache = CompressedTensorsCache(Config.dynamic("int4", model.config), max_cache_len)
    torch.compile(model, backend="eager", fullgraph=bool(max_cache_len))(**inputs, **{CACHE_ARGUMENT: cache})
    cache.reorder_cache(torch.tensor([1, 0]))
    expected = cache_of(model(**inputs)).layers[0].keys
    torch.testing.assert_close(cache.layers[0].keys[1, :, 40:44], expected[0, :, 40:44], rtol=0, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("family", ["Llama", "Gemma 3"])
def test_a_step_can_be_captured_in_a_cuda_graph(family, fused):
    model, cache, ids, step = started(family, "cuda", 400, length=400, fused_attention=fused)
    token, graph = ids[:, PROMPT : PROMPT + 1].clone(), torch.cuda.CUDAGraph()
    step(token)  # Compiles the kernels.
    with torch.cuda.graph(graph):
        output = step(token)
    logits = []
    for next_token in ids[:, PROMPT + 1 :].split(1, 1):
        token.copy_(next_token)
        graph.replay()
        logits.append(output.clone())
    assert logit_error(torch.cat(logits, 1), model(ids).logits[:, PROMPT + 1 :]) < TOLERANCE
    stats = cache.stats()
    assert (stats.backend, stats.fused_calls if fused else stats.dequantized_calls) == ("triton", 2 * (400 - PROMPT))


@pytest.mark.gpu
@pytest.mark.parametrize("max_cache_len", [None, 4096])
def test_a_layers_step_takes_one_launch_and_never_waits(max_cache_len):
    from transformers import AttentionInterface

    cache, states = CompressedTensorsCache(Config.dynamic(), max_cache_len), torch.randn(1, 2, 2000, 64, device="cuda")
    token = states[:, :, :1]

    def step():
        with cache._one_call():
            AttentionInterface()["sdpa"](None, token, *cache.update(token, token, 0), None)

    cache.update(states, states, 0)
    step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    launches = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert len(launches) == 1
