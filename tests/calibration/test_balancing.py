import json
import re

import pytest
import torch

from hf_quant_cache import CompressedTensorsCache, calibrate, evaluate, generate_batch
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache._compat import CACHE_ARGUMENT
from hf_quant_cache.calibration import balancing, sensitivity
from hf_quant_cache.evaluation.scores import Scores

from .. import families
from ..cli.running import error_of, output_of
from ..generation import assert_ran, cache_of, generate
from ..serving.serve import assert_right, batching, greedy, needs_batching, random_prompts
from .subjects import saved_model, some_texts, tiny_model, tiny_tokenizer

TEXTS = some_texts(*[128] * 6)


def lopsided():
    """A few channels are large and hardly read, and so are all the values of the first layer."""
    model = tiny_model()
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.k_proj.weight.view(2, 2, 8, -1)[:, :, :2] *= 12
            layer.self_attn.q_proj.weight.view(4, 2, 8, -1)[:, :, :2] /= 12
            layer.self_attn.v_proj.weight.view(2, 16, -1)[:, :3] *= 12
            layer.self_attn.o_proj.weight.view(-1, 4, 16)[..., :3] /= 12
        model.model.layers[0].self_attn.o_proj.weight *= 0.03
    return model


def balanced(model, texts=TEXTS, dtype="int3", **options):
    return calibrate(
        model, tiny_tokenizer(), texts, dtype, "balanced", **{"max_length": 128, "progress": False} | options
    )


@pytest.fixture(scope="module")
def config():
    return balanced(lopsided())


def test_it_lowers_the_error_on_other_texts_at_the_same_bytes(config):
    channels_only = Config.from_dict(config.to_dict() | {"layer_dtypes": None})
    configs, texts = [Config.dynamic("int3"), channels_only, config], some_texts(128, 128, seed=1)
    plain, channels, both = evaluate(
        lopsided(), tiny_tokenizer(), texts, configs, prompt_length=64, progress=False
    ).results
    assert both.kl < 0.5 * channels.kl < 0.25 * plain.kl
    assert (both.name, both.bytes_per_token) == ("int3 balanced (2)", plain.bytes_per_token)
    assert dict(config.layer_dtypes)[0] == "int2"
    assert config.layer_sensitivity[0] < 0.2 * max(config.layer_sensitivity)
    assert Config.from_dict(config.to_dict()).layer_sensitivity == config.layer_sensitivity


def test_values_that_are_hardly_read_give_all_but_one_bit_away():
    config = balanced(lopsided(), dtype="int2")
    assert dict(config.layer_dtypes)[0] == "int2/int1"
    configs, texts = [Config.from_dict(config.to_dict() | {"layer_dtypes": None}), config], some_texts(128, seed=1)
    even, uneven = evaluate(lopsided(), tiny_tokenizer(), texts, configs, prompt_length=64, progress=False).results
    assert uneven.kl < 0.8 * even.kl and uneven.bytes_per_token == even.bytes_per_token


def test_one_bad_passage_does_not_decide_what_is_kept():
    reference, predicted = torch.tensor([[0.5, 0.5], [0.6, 0.4]])[:, None, None].repeat(1, 1, 80, 1)
    predicted[:, 30:35] = torch.tensor([0.999, 0.001])
    scores = Scores()
    scores.add(predicted.log(), reference.log(), torch.zeros(1, 80, dtype=torch.long))
    scores.end_windows()
    assert scores.median_kl() == pytest.approx(0.02041, rel=1e-3) and scores.summary()["kl"] > 0.15


def test_a_tiny_token_with_a_huge_gradient_costs_little():
    """Attention rests on such tokens. Their scales are tiny too, so their layers need no more bits."""
    torch.manual_seed(0)
    states, squares = torch.randn(2, 300, 16), torch.ones(2, 300, 16)
    ordinary = sensitivity._costs(states, squares).sum()
    states[:, 100] *= 0.01
    squares[:, 100] *= 10_000
    assert 0.98 < sensitivity._costs(states, squares).sum() / ordinary < 1.02


def test_it_survives_saving_and_runs_fused_by_every_route(native, config, tmp_path):
    config.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "kv_cache_config.json").read_text())["format_version"] == 3
    assert Config.from_pretrained(tmp_path) == config
    model, inputs = lopsided().to(native.device), {"input_ids": torch.randint(3, 60, (1, 100), device=native.device)}
    growing, fixed = (
        cache_of(generate(model, inputs, config.to_dict() | options, steps=3, disable_compile=True))
        for options in ({}, {"max_cache_len": 200})
    )
    growing.save(tmp_path / "cache")
    for cache in (growing, fixed):
        assert_ran(cache, native)
    for other in (fixed, CompressedTensorsCache.load(tmp_path / "cache", native.device)):
        assert other.config == config
        torch.testing.assert_close(other.layers[1].keys, growing.layers[1].keys)


@needs_batching
def test_it_is_served(config):
    model, inputs = lopsided(), [[token % 60 for token in prompt] for prompt in random_prompts(100, 9)]
    assert_right(model, config, generate_batch(model, inputs, config, greedy(), batching(page_size=64)), 2e-3)


@pytest.mark.parametrize(
    "changes",
    [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"head_dim": 32}, {"num_key_value_heads": 1}],
    ids=str,
)
@pytest.mark.parametrize("route", ["generate", "forward"])
def test_it_is_refused_for_another_model(config, changes, route):
    model, inputs = families.tiny_model(**{"head_dim": 16} | changes), families.prompts()
    with pytest.raises(ValueError, match=r"another model|the model has 1 layers"):
        if route == "generate":
            generate(model, inputs, config, steps=2)
        else:
            model(**inputs, **{CACHE_ARGUMENT: CompressedTensorsCache(config)})


def test_it_is_refused_for_export(config, tmp_path):
    with pytest.raises(ValueError, match="Other engines cannot read"):
        config.save_pretrained(tmp_path / "output", saved_model(tmp_path / "model"))
    assert not (tmp_path / "output").exists()


def test_what_does_not_help_is_not_kept(monkeypatch):
    factors = balancing._factors
    monkeypatch.setattr(balancing, "_factors", lambda costs: 1 / factors(costs))
    monkeypatch.setattr(balancing, "_layer_dtypes", lambda *_: ())
    with pytest.warns(UserWarning, match="did not help.*held-out tokens"):
        assert balanced(model := lopsided()) == Config.dynamic("int3", model.config)


@pytest.mark.filterwarnings("ignore:Balancing did not help")
@pytest.mark.parametrize("family", ["gpt2", "gemma3n_text", "lfm2", "youtu", "t5"])
def test_other_kinds_of_model_from_short_texts_and_without_a_trace(family):
    model = tiny_model(family)
    config = balanced(model, some_texts(*[16] * 16), "int4", max_length=128)
    assert (config.dtype, config.is_dynamic) == ("int4", True)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({"dtype": "fp8"}, "needs an integer dtype"), ({"texts": some_texts(70)}, "at least two windows")],
)
def test_bad_input(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        balanced(tiny_model(), **arguments)


def test_the_command_reports_and_writes_the_config(capsys, tmp_path):
    lopsided().save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    line = (
        "calibrate",
        tmp_path / "model",
        "--texts",
        tmp_path / "texts.txt",
        "--dtype",
        "int3",
        "-o",
        tmp_path / "out",
    )
    assert "int3 needs dynamic scales" in error_of(capsys, *line)
    assert "Wrote int3 settings" in output_of(capsys, *line, "--strategy", "balanced", "--max-length", 128)
    assert Config.from_pretrained(tmp_path / "out").key_balance
    assert re.search(
        r"int3, dynamic, balanced.*\nOther layers +0: int2", output_of(capsys, "inspect", tmp_path / "out")
    )
    asking = "generate", tmp_path / "model", "w1", "--max-new-tokens", 2, "--cache-config", tmp_path / "out"
    assert "of balanced int3 (it varies by layer)" in output_of(capsys, *asking)
