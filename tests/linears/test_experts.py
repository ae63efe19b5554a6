import copy
import io

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hf_quant_cache import quantize_linears
from hf_quant_cache.linears.experts import FP8Projections

from ..families import FAMILIES, make_attention_matter, prompts, tiny_model
from ..generation import logit_error

ROUTED = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 48}


def llama4():
    torch.manual_seed(0)
    settings = FAMILIES["Mixtral"][1] | {"head_dim": 16, "intermediate_size": 48, "intermediate_size_mlp": 64}
    return make_attention_matter(AutoModelForCausalLM.from_config(AutoConfig.for_model("llama4_text", **settings)))


def routed_tokens(count=7):
    generator = torch.Generator().manual_seed(0)
    weights, chosen = torch.rand(count, 5, generator=generator).topk(2)
    return torch.randn(count, 64, generator=generator), chosen, weights


@pytest.mark.parametrize("family", ["Mixtral", "gpt-oss"])  # The second is transposed and interleaved, and has biases.
def test_experts_compute_what_they_did_in_a_quarter_of_the_bytes(native, family):
    model = tiny_model(family, device=native.device, **ROUTED)
    experts, routed = model.model.layers[0].mlp.experts, [each.to(native.device) for each in routed_tokens()]
    expected = experts(*routed)
    quantize_linears(model)
    assert 0.01 < (experts(*routed) - expected).norm() / expected.norm() < 0.09
    assert [each.dtype.itemsize for each in experts.parameters() if each.ndim == 3] == [1, 1]
    assert experts(*(each[:0] for each in routed)).shape == (0, 64)


def test_an_index_past_the_last_expert_adds_nothing():
    experts = quantize_linears(tiny_model("gpt-oss", **ROUTED)).model.layers[0].mlp.experts
    tokens, chosen, weights = routed_tokens()
    expected = experts(tokens, chosen[:, :1], weights[:, :1])
    chosen[:, 1] = 5
    assert torch.equal(experts(tokens, chosen, weights), expected)


def test_copies_casts_and_compilation_keep_the_experts():
    experts, routed = quantize_linears(tiny_model("Mixtral", **ROUTED)).model.layers[0].mlp.experts, routed_tokens()
    expected = experts(*routed)
    torch.save(experts, file := io.BytesIO())
    twins = copy.deepcopy(experts).half().float(), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(torch.compile(experts, fullgraph=True, backend="aot_eager")(*routed), expected)
    experts.down_proj.weight_scale.zero_()
    assert all(torch.equal(twin(*routed), expected) for twin in twins)


def test_experts_can_be_ignored():
    model = quantize_linears(tiny_model("Mixtral"), ignore="layers.0.mlp.experts")
    assert [isinstance(layer.mlp.experts.down_proj, FP8Projections) for layer in model.model.layers] == [False, True]


def test_llama_4_has_experts_of_its_own():
    model, inputs = llama4(), prompts(length=12)
    expected = model(**inputs).logits
    quantize_linears(model, ignore=["self_attn", "shared_expert"])
    assert sum(each.dtype.itemsize == 1 for each in model.parameters()) == 2 * 2 * 3
    assert 0.001 < logit_error(model(**inputs).logits, expected) < 0.1
