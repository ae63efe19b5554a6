"""Which models run on pages. The others are refused before any request."""

from contextlib import suppress
from functools import cache

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, GenerationMixin

from hf_quant_cache import generate_batch, init_continuous_batching

from ..families import FAMILIES, make_attention_matter, tiny_model
from ..integration.test_cutting import every_architecture
from ..integration.test_handover import with_a_prefix
from .serve import (
    DYNAMIC,
    STATIC,
    assert_right,
    batching,
    greedy,
    manager_for,
    needs_batching,
    random_prompts,
    results_of,
)

pytestmark = needs_batching

LLAMA = FAMILIES["Llama"][1]
PROMPTS = random_prompts(1, 7, 131)
KINDS = {
    "JetMoE": (
        "jetmoe",
        {"num_attention_heads": 6, "kv_channels": 16, "num_local_experts": 3, "num_experts_per_tok": 3},
    ),
    "StableLM": ("stablelm", {}),  # Its layers drop the batch's keywords.
    "Doge": ("doge", {"sliding_window": 64}),
    "Moshi": ("moshi", {"ffn_dim": 64}),
    "OPT": ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 64}),
}


def built(kind, **changes):
    if kind in FAMILIES:
        return tiny_model(kind, **changes)
    torch.manual_seed(0)
    model_type, settings = KINDS[kind]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **LLAMA | settings | changes))
    for name, parameter in make_attention_matter(model).named_parameters():
        if name.endswith(".A"):  # At zero, Doge's mask would not depend on the values.
            parameter.fill_(0.5)
    return model


def answered(model, config=DYNAMIC, pads=False, **settings):
    manager = manager_for(model, config, greedy(12), **{"max_batch_tokens": 30} | settings)
    manager.warmup()
    manager.batch_processor.model_runner.pad_inputs = pads
    with manager:
        return results_of(manager, len(manager.add_requests(PROMPTS))), manager.stats()


@pytest.mark.parametrize("kind", ["JetMoE", "StableLM", "DeepSeek V3"])
def test_models_with_habits_of_their_own_are_fused(kind):
    results, stats = answered(model := built(kind))
    assert stats.fused_calls >= 2 * 11 and not stats.dequantized_calls
    assert_right(model, DYNAMIC, results)


def test_a_hooked_latent_projection_is_followed_if_it_is_linear_and_else_refused():
    model = built("MiniCPM3")
    hook = model.model.layers[1].self_attn.kv_b_proj.register_forward_hook
    hook(lambda *call: 2 * call[2])
    results, stats = answered(model)
    assert stats.fused_calls and not stats.dequantized_calls
    assert_right(model, DYNAMIC, results)
    hook(lambda *call: call[2].tanh())
    results = generate_batch(model, PROMPTS, DYNAMIC, greedy(), batching()).values()
    assert [("not a linear map" in each.error, each.generated_tokens) for each in results] == [(True, [])] * 3


@pytest.mark.parametrize(("config", "pads"), [(DYNAMIC, False), (STATIC, True)], ids=["dynamic", "static and padded"])
@pytest.mark.parametrize("kind", ["DiffLlama", "Doge"])
def test_models_that_work_on_their_history_get_it_dequantized(kind, config, pads):
    results, stats = answered(model := built(kind), config, pads)
    assert stats.dequantized_calls >= 2 * 3 * 12 and not stats.fused_calls
    assert_right(model, config, results, 0.06)


def test_a_tower_keeps_its_own_attention():
    """GOT-OCR 2's cannot be replaced."""
    tower = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "mlp_dim": 16, "image_size": 32}
    config = AutoConfig.for_model("got_ocr2", text_config=LLAMA | {"model_type": "qwen2"}, vision_config=tower)
    attention = {"": "eager", "vision_config": "eager", "text_config": "sdpa"}
    model = make_attention_matter(AutoModelForImageTextToText.from_config(config, attn_implementation=attention))
    results, stats = answered(model)
    assert [getattr(model.config, part, model.config)._attn_implementation for part in attention] == [
        *attention.values()
    ]
    assert stats.fused_calls >= 2 * 11
    assert_right(model, DYNAMIC, results)


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("Qwen 3.5", {}, "takes no layers of type linear_attention"),
        ("Falcon-H1", {}, "takes no layers of type hybrid"),
        ("GPT-NeoX", {}, "in a way that fails.*'kwargs'"),
        ("OPT", {}, "in a way that fails.*'get_seq_length'"),
        ("T5", {}, "decoder"),
        ("BLOOM", {}, "attention cannot be replaced"),
        ("Moshi", {}, "in several steps"),
        ("Gemma 3", {"use_bidirectional_attention": True}, "in several steps"),
    ],
)
def test_other_models_are_refused_with_the_cause(kind, changes, cause):
    with pytest.raises(ValueError, match=cause):
        generate_batch(built(kind, **changes), [[5]], DYNAMIC, greedy(), batching())


def test_virtual_tokens_are_refused():
    with pytest.raises(ValueError, match="virtual tokens"):
        manager_for(with_a_prefix("Llama"))


def offloaded(folder, *parts):
    pytest.importorskip("accelerate")
    tiny_model().save_pretrained(folder)
    places = dict.fromkeys(["lm_head", "model.embed_tokens", "model.rotary_emb", "model.norm"], "cpu")
    places |= dict.fromkeys(["model.layers.0", "model.layers.1"], "cpu") | dict.fromkeys(parts, "disk")
    return AutoModelForCausalLM.from_pretrained(folder, device_map=places, offload_folder=folder / "offload")


def test_offloaded_layers_change_no_answer(tmp_path):
    settings = {"max_requests_per_batch": 2}  # While a request waits, the weights are checked for changes.
    results, stats = answered(offloaded(tmp_path, "model.layers.1", "lm_head"), **settings)
    assert stats.fused_calls >= 2 * 11
    assert_right(tiny_model(), DYNAMIC, results)


def test_offloaded_embeddings_are_refused(tmp_path):
    with pytest.raises(ValueError, match="first weights are offloaded"):
        manager_for(offloaded(tmp_path, "model.embed_tokens"))


@cache
def second_device():
    """Without two GPUs, torch's lazy tensors are one: they refuse to mix with a CPU's."""
    if torch.cuda.device_count() > 1:
        return "cuda:0", "cuda:1"
    pytest.importorskip("torch._lazy.ts_backend").init()
    return "cpu", "lazy"


@pytest.mark.parametrize("kind", ["Llama", "Doge"])
def test_a_layer_on_another_device_uses_the_pages_on_the_first(kind):
    hooks = pytest.importorskip("accelerate.hooks")
    (first, second), model = second_device(), built(kind)
    model.to(first).hf_device_map = {"": first, "model.layers.1": second}
    hooks.add_hook_to_module(model.model.layers[1].to(second), hooks.AlignDevicesHook(second, io_same_device=True))
    results = generate_batch(model, PROMPTS[1:], DYNAMIC, greedy(3), batching(max_batch_tokens=100))
    assert_right(built(kind), DYNAMIC, results, 0.06)


def error_against_generate(model, results):
    """Of the log-probabilities, when `generate` has the default cache and is made to choose the same tokens."""
    errors = []
    for result in results.values():
        assert result.error is None
        text, start = result.prompt_ids + result.generated_tokens, len(result.prompt_ids)

        def force(ids, scores, text=text):
            return torch.full_like(scores, -1e9).index_fill(1, torch.tensor(text[ids.shape[1]]), 0)

        options = {"do_sample": False, "num_beams": 1, "use_cache": True, "eos_token_id": None, "output_logits": True}
        output = GenerationMixin.generate(
            model,
            input_ids=torch.tensor([text[:start]]),
            max_new_tokens=len(result.logprobs),
            logits_processor=[force],
            return_dict_in_generate=True,
            **options,
        )
        expected = torch.cat(output.logits).log_softmax(1)[range(len(result.logprobs)), text[start:]]
        errors.append(expected - torch.tensor(result.logprobs))
    return torch.cat(errors).abs().max().item()


@pytest.mark.parametrize("architecture", every_architecture(), ids=lambda each: each.name)
def test_every_architecture_that_transformers_batches_rightly_and_no_wrong_answer(architecture, record_property):
    """It takes minutes, and so runs only with `--every-case`."""
    from tiny_models import plain_tokens, tiny_model

    try:
        model = tiny_model(architecture, None, 0)
    except Exception as error:
        pytest.skip(f"It cannot be built: {error}")
    torch.manual_seed(0)
    prompts, settings = [plain_tokens(length).tolist() for length in (5, 30, 58)], batching(max_batch_tokens=40)
    theirs_is_right = False
    with suppress(Exception):
        stock = tiny_model(architecture, None, 0)
        theirs_is_right = error_against_generate(stock, stock.generate_batch(prompts, greedy(6), settings)) < 0.01
    record_property("theirs_is_right", theirs_is_right)
    try:
        with init_continuous_batching(model, DYNAMIC, greedy(6), settings) as manager:
            results = results_of(manager, len(manager.add_requests(prompts)))
    except ValueError as refusal:
        assert not theirs_is_right and "cannot run on quantized pages" in str(refusal)
        return
    has_close_calls = model.config.model_type == "phimoe"  # Its router weighs the first expert apart.
    assert error_against_generate(model, results) < (0.3 if has_close_calls else 0.04)
    is_fused = model.config.model_type not in ("diffllama", "doge")
    assert (manager.stats().fused_calls > 0, manager.stats().dequantized_calls == 0) == (is_fused, is_fused)
    record_property("is_fused", is_fused)
