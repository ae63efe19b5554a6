import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache.cache import sharding
from hf_quant_cache.formats import INT8, Scheme

from ..families import FAMILIES, tiny_model
from ..generation import logit_error
from ..processes import run_ranks
from .ranks import observe, run_rank
from .serve import needs_batching

HEAD_SIZES = torch.tensor([1.0, 8.0, 64.0, 512.0])
# Llama gives each rank a range of heads. OLMo 2 gathers them, so every rank holds all.
HEADS_PER_RANK = {"llama": 2, "olmo2": 4}


def model_with_very_different_heads(model_type):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **FAMILIES["Llama"][1] | {"num_key_value_heads": 4})
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 2:
            parameter.normal_(0, 1 / 8)
    sizes = HEAD_SIZES.repeat_interleave(16)
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight *= sizes[:, None]
        layer.self_attn.o_proj.weight /= sizes
    key_scales, value_scales = [[0.03, 0.04, 0.05, 0.06]] * 2, [(0.04 * HEAD_SIZES).tolist()] * 2
    return model, Config("int8", key_scales, value_scales, value_zero_points=[[-20, -7, 7, 20]] * 2)


@pytest.fixture(scope="module")
def alone_and_ranks(tmp_path_factory):
    """What one process sees, and what each of two gloo ranks on loopback sees."""
    folder, alone = tmp_path_factory.mktemp("ranks"), {}
    subjects = {model_type: model_with_very_different_heads(model_type) for model_type in HEADS_PER_RANK}
    subjects["latent"] = tiny_model("MiniCPM3"), Config("int8", [[0.03]] * 2, [[0.05]] * 2)
    for model_type, (model, config) in subjects.items():
        model.save_pretrained(folder / model_type)
        config.save_pretrained(folder / model_type / "scales")
        alone[model_type] = observe(model, config)
    run_ranks(2, run_rank, folder)
    return alone, [torch.load(folder / f"rank{rank}.pt") for rank in "01"]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", HEADS_PER_RANK)
@pytest.mark.parametrize("name", ["static", "own cache", "dynamic"])
def test_two_ranks_keep_their_own_heads_and_match_one_process(alone_and_ranks, model_type, name):
    alone, ranks = alone_and_ranks
    expected, heads = alone[model_type][name], HEADS_PER_RANK[model_type]
    for rank, seen in enumerate(ranks):
        ours, first = seen[model_type][name], rank * heads % 4
        assert ours["route"] == ("fused", "cpu")
        assert ours["codes"].shape[1] == heads
        assert (ours["codes"].int() - expected["codes"][:, first : first + heads]).abs().max() <= 1
        assert logit_error(ours["logits"], expected["logits"]) < 0.005


@pytest.mark.slow
def test_each_rank_folds_its_own_part_of_a_latent_projection(alone_and_ranks):
    alone, ranks = alone_and_ranks
    for seen in ranks:
        assert seen["latent"]["dynamic"]["route"] == ("fused", "cpu")
        assert logit_error(seen["latent"]["dynamic"]["logits"], alone["latent"]["dynamic"]["logits"]) < 0.005


@needs_batching
@pytest.mark.slow
@pytest.mark.parametrize("model_type", [*HEADS_PER_RANK, "latent"])
def test_two_ranks_batch_continuously_as_one_process_does(alone_and_ranks, model_type):
    alone, ranks = alone_and_ranks
    for seen in ranks:
        for (tokens, logprobs), expected in zip(seen[model_type]["paged"], alone[model_type]["paged"], strict=True):
            assert (tokens, len(tokens)) == (expected[0], 8)
            assert logprobs == pytest.approx(expected[1], abs=0.02)


@pytest.mark.parametrize(
    ("position", "heads", "expected"),
    [
        ((1, 4), 1, (2.0,)),
        ((1, 4), 2, (1.0, 2.0)),  # Fewer shards than ranks: neighbours hold the same heads.
        ((2, 4), 2, (3.0, 4.0)),
        ((1, 3), 2, (1.0, 2.0, 3.0, 4.0)),  # No sharding explains these, so allocation refuses them.
        ((0, 1), 2, (1.0, 2.0, 3.0, 4.0)),
    ],
)
def test_scales_follow_the_ranks_heads(monkeypatch, position, heads, expected):
    monkeypatch.setattr(sharding, "_tensor_parallel_position", lambda: position)
    assert sharding.for_own_heads(Scheme(INT8, (1.0, 2.0, 3.0, 4.0)), heads).scales == expected
