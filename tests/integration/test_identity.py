"""One identity covers all that changes a model's keys and values, and nothing else."""

import copy
from contextlib import ExitStack

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_quant_cache.cache.origin import differences
from hf_quant_cache.integration import weights
from hf_quant_cache.integration.identity import identity_of, stamp_of

from ..families import prompts, tiny_model


def with_adapters(model, *names):
    from peft import LoraConfig, get_peft_model

    settings = {"target_modules": ["k_proj", "embed_tokens"], "init_lora_weights": False}
    adapted = get_peft_model(model, LoraConfig(**settings), names[0])
    for name in names[1:]:
        adapted.add_adapter(name, LoraConfig(**settings))
    return adapted.eval().requires_grad_(False)


def swap_layers(model):
    layers = model.model.layers
    layers[0], layers[1] = layers[1], layers[0]


@pytest.mark.parametrize(
    ("change", "what"),
    [
        (lambda model: model.model.layers[0].self_attn.k_proj.weight[3, 5].add_(1e-6), "weights"),
        (lambda model: model.model.layers[1].input_layernorm.weight.mul_(1.01), "weights"),
        (lambda model: model.model.layers[0].self_attn.k_proj.bias[-1].add_(1), "weights"),
        (lambda model: model.model.embed_tokens.weight.neg_(), "weights"),
        (lambda model: model.load_state_dict(tiny_model("Qwen 2", seed=1).state_dict(), assign=True), "weights"),
        (swap_layers, "weights"),
        (lambda model: model.bfloat16(), "weights"),
        (lambda model: model.config.rope_parameters.update(rope_theta=5e5), "`rope_parameters`"),
        (lambda model: setattr(model.config, "is_causal", False), "`is_causal`"),
        (lambda model: with_adapters(model, "one"), "adapters"),
    ],
)
def test_a_change_shows(change, what):
    model = tiny_model("Qwen 2")
    stamp, identity = stamp_of(model), identity_of(model)
    change(model)
    assert differences(identity, identity_of(model)) == [what]
    assert stamp_of(model) != stamp


def test_edits_that_torch_does_not_count_show_too():
    model = tiny_model()
    weight, before = model.model.layers[0].self_attn.k_proj.weight, identity_of(model)
    weight.data.mul_(1.01)
    assert differences(before, before := identity_of(model)) == ["weights"]
    weight.data[3, 5] += 1
    assert differences(before, identity_of(model, reread=True)) == ["weights"]


def test_the_same_model_in_any_guise_agrees(native, tmp_path):
    model = tiny_model("Gemma 3", tie_word_embeddings=False)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager").to(native.device)
    loaded.config.pad_token_id, loaded.config.use_cache = 5, False
    loaded.lm_head.weight.data.zero_()
    with torch.inference_mode():
        frozen = copy.deepcopy(model)
    for same in (loaded, model.model, frozen):
        assert differences(identity_of(model), identity_of(same)) == []


def test_a_vision_tower_counts_unless_one_side_has_none():
    model = tiny_model("LLaVA")
    before = identity_of(model)
    next(model.model.vision_tower.parameters()).add_(1)
    assert differences(before, identity_of(model)) == ["weights"]
    assert differences(before, identity_of(model.get_decoder())) == []


def test_only_active_adapters_count():
    base = tiny_model()
    plain, model = identity_of(base), with_adapters(base, "one", "two")
    seen = [identity_of(base)]
    with model.disable_adapter():
        assert identity_of(base) == plain
    layer = base.model.layers[1].self_attn.k_proj
    layer.lora_A["two"].weight.add_(1)
    assert identity_of(base) == seen[0]
    with ExitStack() as hooks:
        for change in (
            lambda: model.set_adapter("two"),
            lambda: layer.set_scale("two", 0.5),
            lambda: base.model.embed_tokens.lora_embedding_A["two"].detach().add_(1),
            lambda: hooks.enter_context(model._enable_peft_forward_hooks(adapter_names=["one", "two"])),
        ):
            stamp = stamp_of(base)
            change()
            assert all(differences(identity_of(base), other) == ["adapters"] for other in seen)
            assert stamp_of(base) != stamp
            seen.append(identity_of(base))


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_offloaded_weights_count(place, tmp_path):
    from accelerate import cpu_offload, disk_offload

    models = [tiny_model(), tiny_model()]
    models[1].model.layers[1].mlp.up_proj.weight[3, 5] += 1
    for index, model in enumerate(models):
        device = {"execution_device": torch.device("cpu")}
        cpu_offload(model, **device) if place == "cpu" else disk_offload(model, tmp_path / str(index), **device)
        assert model.model.layers[1].mlp.up_proj.weight.is_meta
    assert [differences(identity_of(tiny_model()), identity_of(model)) for model in models] == [[], ["weights"]]
    stamp = stamp_of(model)
    model(**prompts())
    assert stamp_of(model) == stamp


def test_weights_are_read_again_only_after_a_change(monkeypatch):
    reads, digest = [], weights.digest
    monkeypatch.setattr(weights, "digest", lambda tensors: reads.append(len(all := list(tensors))) or digest(all))
    base = tiny_model()
    model = with_adapters(base, "one", "two")
    for _ in range(2):
        identity_of(base)
        model(**prompts())
    assert len(reads) == 2
    model.set_adapter("two")
    identity_of(base)
    assert reads[2:] == reads[1:2]  # The adapters alone.


def test_settings_that_another_release_adds_do_not_count():
    ours = identity_of(tiny_model())
    later = {"decoder": ours["decoder"] | {"transformers_version": "99.0", "`new`": "1"}}
    assert differences(ours, later) == []
    later["decoder"]["`hidden_act`"] = "other"
    assert differences(ours, later) == ["`hidden_act`"]


def test_digests_never_change_since_files_hold_them(native):
    tensor = (torch.arange(3001) % 97).to(native.device, torch.bfloat16)
    assert weights.digest([tensor[1:], tensor[:5].to(torch.int8)]) == "51c8cf28001df3f470ae40b33a351016"
