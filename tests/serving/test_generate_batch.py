import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache import _compat, generate_batch, init_continuous_batching
from hf_quant_cache.ops.backends import kernels

from ..cache.test_centres import with_key_offsets
from ..families import prompts, tiny_model
from ..integration.test_compressed_tensors import checkpoint as checkpoint
from ..shared import shared_path
from .serve import (
    DYNAMIC,
    STATIC,
    assert_right,
    batching,
    greedy,
    logprob_error,
    manager_for,
    needs_batching,
    random_prompts,
    results_of,
)

LENGTHS = (1, 15, 16, 17, 150)


def test_an_old_transformers_is_told_which_version_it_needs(monkeypatch):
    monkeypatch.setattr(_compat, "HAS_CONTINUOUS_BATCHING", False)
    for call in (lambda: generate_batch(None, [[1]]), lambda: init_continuous_batching(None)):
        with pytest.raises(ValueError, match=r"needs transformers 5\.27"):
            call()


@needs_batching
class TestAnswers:
    @pytest.mark.parametrize(
        "config",
        [
            DYNAMIC,
            STATIC,
            Config.dynamic("fp8"),
            Config.dynamic("fp8_e5m2"),
            Config.dynamic("int4"),
            Config.dynamic("int8", value_dtype="int4"),
        ],
        ids=lambda config: config._format,
    )
    def test_match_one_pass_and_come_from_the_fused_kernel(self, native, config, monkeypatch):
        model, inputs, calls = tiny_model(device=native.device), random_prompts(*LENGTHS), []
        attend = kernels(native.name).attend
        monkeypatch.setattr(kernels(native.name), "attend", lambda *given: calls.append(given[1]) or attend(*given))
        results = generate_batch(model, inputs, config, greedy(20), batching(page_size=128, num_blocks=8))
        assert len(calls) >= 2 * 3
        assert [(result.prompt_ids, len(result.generated_tokens)) for result in results.values()] == [
            (prompt, 20) for prompt in inputs
        ]
        # On a GPU, attention's own rounding tips a few of the coarser codes.
        assert_right(
            model, config, results, 2e-3 if native.name == "cpu" else 0.02 if config._format == "int8" else 0.3
        )

    def test_have_the_form_of_the_models_own_which_stays_unquantized(self):
        model, inputs = tiny_model(), random_prompts(*LENGTHS)
        before = model.generate_batch(inputs, greedy(), batching())
        ours = generate_batch(model, inputs, generation_config=greedy(), continuous_batching_config=batching())
        with manager_for(model) as manager:
            manager.stop(keep_for_next_session=True)
        after = model.generate_batch(inputs, greedy(), batching())
        assert model.config._attn_implementation == "sdpa"
        assert list(ours) == list(before)
        for name, result in before.items():
            assert (type(ours[name]), ours[name].status) == (type(result), result.status)
            assert ours[name].logprobs != result.logprobs == after[name].logprobs

    def test_take_a_formats_name(self):
        with manager_for(tiny_model(), "int8/int4") as manager:
            assert manager.cache_config._format == Config.dynamic("int8", value_dtype="int4")._format

    def test_the_check_notices_other_scales(self):
        model = tiny_model()
        (result,) = generate_batch(model, random_prompts(40), STATIC, greedy(), batching()).values()
        assert logprob_error(model, Config("int8", [[0.01]] * 2, STATIC.value_scales), result) > 0.1

    def test_on_every_backend(self, backend):
        model = tiny_model("Gemma 3", device=backend.device)
        with manager_for(model, generation=greedy(3)) as manager:
            results = results_of(manager, len(manager.add_requests(random_prompts(3, 11))))
        assert (manager.stats().backend, manager.stats().fused_calls > 0) == (backend.name, True)
        assert_right(model, DYNAMIC, results)

    @pytest.mark.parametrize(
        "family", ["Mistral", "Qwen 3", "Phi-3", "GPT-2", "Mixtral", "Gemma 2", "Gemma 3", "gpt-oss"]
    )
    def test_of_each_family_with_prompts_in_chunks(self, family):
        model = tiny_model(family)
        results = generate_batch(model, random_prompts(2, 7, 131), DYNAMIC, greedy(12), batching(max_batch_tokens=30))
        assert_right(model, DYNAMIC, results)

    @pytest.mark.parametrize(("window", "chunk"), [(8, 64), (40, 24), (40, 13), (300, 400)])
    @pytest.mark.parametrize("config", [DYNAMIC, STATIC], ids=["dynamic", "static"])
    def test_under_a_window_that_chunks_wrap(self, native, window, chunk, config):
        model = tiny_model("Gemma 3", device=native.device, sliding_window=window)
        inputs = random_prompts(window - 3, 2 * window + 121)
        results = generate_batch(model, inputs, config, greedy(), batching(max_batch_tokens=chunk))
        assert_right(model, config, results)

    @pytest.mark.parametrize(
        "settings",
        [
            {"max_batch_tokens": 20, "scheduler_type": "prefill_first"},
            {"max_blocks_per_request": 2},  # Some requests outgrow the block table.
            {"page_size": 256, "num_blocks": None},
        ],
        ids=str,
    )
    def test_under_other_settings(self, native, settings):
        model = tiny_model(device=native.device)
        results = generate_batch(model, random_prompts(*LENGTHS), STATIC, greedy(20), batching(**settings))
        assert_right(model, STATIC, results)

    def test_in_bfloat16(self, native):
        model = tiny_model(device=native.device, dtype=torch.bfloat16)
        results = generate_batch(model, random_prompts(*LENGTHS), DYNAMIC, greedy(), batching(max_batch_tokens=32))
        assert_right(model, DYNAMIC, results, tolerance=0.15)

    def test_of_forked_requests_have_the_scales_of_their_copied_pages(self, native):
        model = tiny_model(device=native.device)
        sampling = greedy(do_sample=True, top_k=0, num_return_sequences=3)
        results = generate_batch(model, random_prompts(27, 6), DYNAMIC, sampling, batching())
        assert len({tuple(result.generated_tokens) for result in results.values()}) == 6
        assert_right(model, DYNAMIC, results)

    @pytest.mark.parametrize(
        "settings", [{"page_size": 64, "max_batch_tokens": 50}, {"max_blocks_per_request": 0}], ids=str
    )
    def test_in_int4_survive_large_key_offsets_also_after_a_reused_prefix_or_a_fork(self, native, settings):
        model, (prefix, *tails) = with_key_offsets(device=native.device), random_prompts(128, 3, 30)
        sampling, config = greedy(30, do_sample=True, top_k=0, num_return_sequences=2), Config.dynamic("int4")
        with manager_for(model, config, sampling, **settings) as manager:
            results = []
            for tail in tails:  # The first has ended when the second comes.
                manager.add_request(prefix + tail)
                results += results_of(manager, 2).values()
        errors = []
        for result in results:
            ids = torch.tensor([result.prompt_ids + result.generated_tokens], device=native.device)
            exact = model(ids).logits[0, -31:-1].log_softmax(-1).cpu()[range(30), result.generated_tokens]
            errors.append((torch.tensor(result.logprobs) - exact).abs().mean())
        assert max(errors) < 0.16

    def test_of_a_fork_read_its_parents_exact_tokens(self, native):
        model, config = tiny_model(device=native.device), Config.dynamic("int4")
        sampling = greedy(do_sample=True, top_k=0, num_return_sequences=3)
        results = generate_batch(model, random_prompts(100), config, sampling, batching(page_size=64))
        errors = [logprob_error(model, config, result, split=-1) for result in results.values()]  # Where it forks.
        assert max(errors) < (2e-3 if native.name == "cpu" else 0.3)

    @pytest.mark.hub
    def test_of_a_real_model_with_every_default(self):
        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        model, tokenizer = AutoModelForCausalLM.from_pretrained(name).float(), AutoTokenizer.from_pretrained(name)
        inputs = [tokenizer.encode(f"The capital of {land} is") for land in ("France", "the United Kingdom")]
        results = generate_batch(model, inputs, max_new_tokens=2)
        assert [tokenizer.decode(result.generated_tokens[0]) for result in results.values()] == [" Paris", " London"]

    def test_take_a_checkpoints_scales_and_skip_its_hook(self, checkpoint, monkeypatch):
        from compressed_tensors.modeling import kvcache

        model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
        with manager_for(model, config=None) as manager, monkeypatch.context() as patch:
            patch.setattr(kvcache, "forward_quantize", None)
            results = results_of(manager, len(manager.add_requests(random_prompts(20, 5))))
        assert manager.cache_config.key_scales == Config.from_pretrained(checkpoint).key_scales
        assert_right(model, manager.cache_config, results)

    @pytest.mark.parametrize("name", ["int8_head_asym", "attn_fp8_head", "w4a16_kv_fp8"])
    def test_of_llm_compressors_checkpoints_keep_their_other_quantization(self, name):
        path = shared_path("checkpoints", name)
        model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        results = generate_batch(model, random_prompts(20, 5), None, greedy(), batching())
        assert_right(model, Config.from_pretrained(path), results, tolerance=2e-4)


@needs_batching
class TestRefusals:
    @pytest.mark.parametrize(
        ("arguments", "cause"),
        [
            ({"cache_config": 8}, "must be a CompressedTensorsQuantizedCacheConfig"),
            ({"cache_config": {"backend": "hqq"}}, "must be a CompressedTensorsQuantizedCacheConfig"),
            ({"cache_config": {"max_cache_len": 64}}, "apply to `generate` only"),
            ({"cache_config": Config("int8", [[1.0] * 3] * 2, [[1.0]] * 2)}, "3 scales for a layer with 2"),
            ({"cache_config": Config("int8", [[1.0]], [[1.0]]), "warmup": False}, "no scales for layer 1"),
            ({"inputs": [[5], []]}, "at least one token"),
            ({"inputs": [[5, 96]]}, "ids from 0 to 95"),
            ({"inputs": [5, 6]}, "list of token ids"),
            ({"inputs": ["text"]}, "list of token ids"),
            ({"page_size": 24}, "multiple of 16"),
            ({"scheduler_type": "lifo"}, "Choose one of: fifo"),
        ],
    )
    def test_of_bad_input_leave_the_model_as_it_was(self, arguments, cause):
        model, arguments = tiny_model(), {"inputs": [[5]], "generation_config": greedy()} | arguments
        settings = {name: arguments.pop(name) for name in ("page_size", "scheduler_type") if name in arguments}
        with pytest.raises(ValueError, match=cause):
            generate_batch(model, **arguments, continuous_batching_config=batching(**settings))
        assert model.config._attn_implementation == "sdpa"

    def test_of_a_second_manager_while_the_model_stays_usable_in_a_pause(self):
        model, inputs = tiny_model(), prompts(batch=2, padding=5)
        expected = model(**inputs).logits[:, -1]
        with manager_for(model) as manager:
            with pytest.raises(ValueError, match="another manager"):
                manager_for(model).start()
            with manager.pause():
                torch.testing.assert_close(model(**inputs).logits[:, -1], expected)
