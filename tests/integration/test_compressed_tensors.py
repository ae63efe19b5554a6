"""Checkpoints with a KV scheme, which load with compressed-tensors' fake-quantizing hook."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache.texts import measuring

from ..families import prompts, tiny_model
from ..generation import OURS, TOLERANCE, assert_ran, cache_of, generate, logit_error, route_of
from ..shared import shared_path

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A tiny Llama with an int8 scale per head."""
    folder = tmp_path_factory.mktemp("checkpoint")
    tiny_model(dtype=torch.bfloat16).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for layer in range(2):
        for side, size in (("k", 0.021), ("v", 0.033)):
            scales = torch.tensor([size * (1 + layer), size * 1.7]).view(2, 1, 1)
            tensors[f"model.layers.{layer}.self_attn.{side}_scale"] = scales.bfloat16()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    scheme = {"num_bits": 8, "type": "int", "strategy": "attn_head", "symmetric": True, "dynamic": False}
    quantization = {"quant_method": "compressed-tensors", "format": "dense", "quantization_status": "compressed"}
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = quantization | {"config_groups": {}, "kv_cache_scheme": scheme}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_same_as_the_plain_model(path, inputs, backend, dtype="auto"):
    model = AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager", dtype=dtype).to(backend.device)
    inputs = {name: tensor.to(backend.device) for name, tensor in inputs.items()}
    config = Config.from_pretrained(path)
    unfused = config.to_dict() | {"fused_attention": False}  # The kernel sums in another order.
    options = {"min_new_tokens": 40, "max_new_tokens": 40, "return_dict_in_generate": True, "output_logits": True}
    ours = model.generate(**inputs, cache_implementation="quantized", cache_config=unfused, **options)
    plain = model.generate(**inputs, **options)
    assert torch.equal(ours.sequences, plain.sequences)
    assert torch.equal(torch.stack(ours.logits), torch.stack(plain.logits))
    code_dtype = torch.float8_e4m3fn if config.dtype == "fp8" else torch.int8
    assert ours.past_key_values._quantized_key_cache[-1].dtype == code_dtype
    assert_ran(ours.past_key_values, backend, "dequantized")
    assert torch.equal(model(**inputs).logits, model(**inputs, past_key_values=CompressedTensorsCache(config)).logits)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_dequantizing_equals_the_plain_model_exactly(native, checkpoint, dtype):
    assert_same_as_the_plain_model(checkpoint, prompts(batch=2, padding=3), native, dtype)


@pytest.mark.parametrize(
    "name",
    [
        *("int8_head", "int8_head_asym", "fp8_head", "fp8_tensor", "fp8_head_sharded", "gemma3_fp8_head", "int4_head"),
        *("attn_fp8_head", "w4a16_kv_fp8", "w_fp8dyn_kv_fp8"),
    ],
)
def test_checkpoints_from_llm_compressor(native, name):
    path = shared_path("checkpoints", name)
    if name != "attn_fp8_head":  # compressed-tensors cannot put its query hook in front of eager attention.
        assert_same_as_the_plain_model(path, prompts(batch=2, padding=3), native)
    model = AutoModelForCausalLM.from_pretrained(path).to(native.device)
    inputs = prompts(device=native.device)
    ours, plain = generate(model, inputs, steps=2), generate(model, inputs, None, steps=2)
    assert_ran(cache_of(ours), native)
    assert logit_error(ours.logits[1], plain.logits[1]) < TOLERANCE  # These run in bfloat16.


@pytest.mark.hub
def test_smollm2_with_llm_compressors_scales(native, tmp_path):
    script = shared_path("checkpoints", "assemble_smollm2.py")
    subprocess.run([sys.executable, script, "int8_head", tmp_path], check=True)
    inputs = AutoTokenizer.from_pretrained(tmp_path)("The capital of France is", return_tensors="pt")
    assert_same_as_the_plain_model(tmp_path, inputs, native)


def test_generate_finds_the_checkpoints_scales(checkpoint):
    model, scales = AutoModelForCausalLM.from_pretrained(checkpoint), Config.from_pretrained(checkpoint).key_scales
    for settings, expected in [
        (None, scales),
        (OURS, scales),
        (OURS | {"dtype": "int8"}, scales),
        (OURS | {"dtype": "fp8"}, None),
        (Config.dynamic("int8").to_dict(), None),
    ]:
        output = generate(model, prompts(), settings, steps=3, cache_implementation="quantized")
        assert (cache_of(output).config.key_scales, route_of(cache_of(output))) == (expected, "fused")


@pytest.mark.parametrize(
    "config", ["int2", "int8", Config("fp8", [[0.1]] * 2, [[0.1]] * 2), Config("int8", [[0.5]] * 2, [[0.5]] * 2)]
)
def test_only_the_checkpoints_own_scheme_rounds_the_prompt(checkpoint, config):
    model, ids = AutoModelForCausalLM.from_pretrained(checkpoint), prompts()["input_ids"]
    own, other = (
        model(ids, past_key_values=CompressedTensorsCache(each)).logits
        for each in (Config.from_pretrained(checkpoint), config)
    )
    assert torch.equal(own, model(ids).logits)
    with measuring(model):
        assert torch.equal(other, model(ids).logits) and not torch.equal(other, own)


def test_the_hook_is_bypassed_for_our_cache_only(checkpoint, monkeypatch):
    from compressed_tensors.modeling import kvcache

    model, calls, quantize = AutoModelForCausalLM.from_pretrained(checkpoint), [], kvcache.forward_quantize
    monkeypatch.setattr(kvcache, "forward_quantize", lambda *arguments: calls.append(1) or quantize(*arguments))
    assert route_of(cache_of(generate(model, prompts(), steps=3))) == "fused"
    assert not calls
    generate(model, prompts(), None, steps=3)
    assert len(calls) == 3 * 2 * 2


def test_two_threads_do_not_swap_caches_in_the_hook(checkpoint):
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    inputs = [prompts(length=length) for length in (70, 120)]
    alone = [generate(model, each, steps=60) for each in inputs]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda each: generate(model, each, steps=60), inputs))
    for output, expected in zip(together, alone, strict=True):
        assert torch.equal(torch.stack(output.logits), torch.stack(expected.logits))
        assert route_of(cache_of(output)) == "fused"


def test_a_hooked_model_compiles_as_one_graph(checkpoint):
    model, ids = AutoModelForCausalLM.from_pretrained(checkpoint).requires_grad_(False), prompts()["input_ids"]
    caches = [CompressedTensorsCache(Config.from_pretrained(checkpoint), max_cache_len=128) for _ in range(2)]
    torch._dynamo.reset()
    logits = []
    for cache, step in zip(caches, (model, torch.compile(model, fullgraph=True, backend="aot_eager")), strict=True):
        model(ids, past_key_values=cache)
        logits.append([step(ids[:, index, None], past_key_values=cache).logits for index in range(3)])
        assert route_of(cache) == "fused"
    torch.testing.assert_close(*logits)
