import json
import math
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from hf_quant_cache import CompressedTensorsCache, calibrate, evaluate
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache._compat import CACHE_ARGUMENT
from hf_quant_cache.evaluation.peers import PEERS
from hf_quant_cache.evaluation.scores import standard_error

from ..calibration.subjects import FAMILIES, some_texts, tiny_model, tiny_tokenizer
from ..shared import shared_path

TOKENIZER = tiny_tokenizer()
TEXTS = some_texts(40, 40, 1, 2, 19)
INT8 = Config.dynamic("int8")


def evaluated(model, configs, texts=TEXTS, **options):
    return evaluate(model, TOKENIZER, texts, configs, progress=False, **options)


def fitted(model, dtype="int8", **options):
    return calibrate(model, TOKENIZER, TEXTS, dtype, method="minmax", progress=False, **options)


def ids_of(text):
    return TOKENIZER(text, return_tensors="pt").input_ids


@torch.no_grad()
def test_figures_equal_those_of_decoding_token_by_token():
    model = tiny_model()
    config = fitted(model, "fp8")
    exact, quantized, targets = [], [], []
    for ids in map(ids_of, TEXTS):
        cache = CompressedTensorsCache(config)
        exact += model(ids).logits[0, :-1]
        quantized += [model(token[None, None], **{CACHE_ARGUMENT: cache}).logits[0, 0] for token in ids[0, :-1]]
        targets += ids[0, 1:]
    exact, quantized = (torch.stack(logits).double().log_softmax(-1) for logits in (exact, quantized))
    divergences = torch.nn.functional.kl_div(quantized, exact, log_target=True, reduction="none").sum(-1)

    report = evaluated(model, [config])
    assert report.tokens == len(targets) == 97
    for result, predicted in ((report.baseline, exact), (report[0], quantized)):
        loss = torch.nn.functional.nll_loss(predicted, torch.stack(targets))
        assert result.perplexity == pytest.approx(math.exp(loss), rel=1e-4)
    assert report[0].kl == pytest.approx(float(divergences.mean()), rel=0.01)
    assert report[0].kl_standard_error == pytest.approx(standard_error(divergences), rel=0.02)
    assert report[0].top1_agreement == int((exact.argmax(-1) == quantized.argmax(-1)).sum()) / 97


def test_the_fused_kernel_runs_and_logits_come_a_step_at_a_time():
    model, caches, positions = tiny_model(), [], []
    model.register_forward_pre_hook(lambda _, __, inputs: caches.append(inputs[CACHE_ARGUMENT]), with_kwargs=True)
    model.lm_head.register_forward_hook(lambda _, __, logits: positions.append(logits.shape[1]))
    evaluated(model, [INT8], some_texts(50))
    stats = caches[-1].stats()
    assert (stats.backend, stats.fused_calls, stats.dequantized_calls) == ("cpu", 12 * 2, 0)
    assert max(positions) == 16


@pytest.mark.parametrize("family", FAMILIES)
def test_kl_is_zero_unquantized_small_calibrated_and_large_for_wrong_scales(family):
    model = tiny_model(family)
    good = fitted(model)
    wrong = replace(good, value_scales=[[scale / 50 for scale in row] for row in good.value_scales])
    report = evaluated(model, {"none": None, "good": good, "wrong": wrong, "dynamic": INT8})
    assert (report["none"].kl, report["none"].top1_agreement) == (0, 1)
    assert report["none"].perplexity == report.baseline.perplexity
    assert 0 < report["good"].kl < report["wrong"].kl / 100
    assert 0 < report["dynamic"].kl < report["wrong"].kl / 100
    assert report["good"].clipped < 0.001 < 0.1 < report["wrong"].clipped


def test_the_baseline_of_a_quantized_checkpoint_is_unquantized(tmp_path):
    coarse = Config("int8", [[0.5]] * 2, [[0.5]] * 2)
    coarse.save_pretrained(tmp_path, tiny_model())
    report = evaluated(AutoModelForCausalLM.from_pretrained(tmp_path), [coarse])
    plain = evaluated(tiny_model(), [coarse])
    assert report.baseline.perplexity == pytest.approx(plain.baseline.perplexity)
    assert report[0].kl == pytest.approx(plain[0].kl, rel=1e-3)
    assert report[0].kl > 0.01


@pytest.mark.parametrize(("dtype", "last_rounded"), [("int8", (-128.5, 127.5)), ("fp8", (-464, 464))])
def test_clipping_is_counted_by_layer_and_head(dtype, last_rounded):
    model, texts = tiny_model(), TEXTS[:2]
    config = fitted(model, dtype, symmetric=False)
    scale, zero = config.key_scales[0][1] / 2, config.key_zero_points[0][1]
    roomy = [[4 * scale for scale in row] for row in config.key_scales]
    roomy[0][1] = scale
    result = evaluated(model, replace(config, key_scales=roomy), texts)[0]
    cache = DynamicCache()  # The first layer's keys do not depend on the cache.
    model(ids_of(texts)[:, :-1], **{CACHE_ARGUMENT: cache})
    scaled = cache.layers[0].keys[:, 1] / scale + zero
    share = float(((scaled < last_rounded[0]) | (scaled > last_rounded[1])).double().mean())
    assert share > 0.01
    assert result.clipped_keys == ((0, pytest.approx(share)), (0, 0))


def test_bytes_per_token_are_those_that_a_cache_uses():
    model = tiny_model().bfloat16()
    configs = [INT8, fitted(model)]
    report = evaluated(model, configs)
    for config, result in zip(configs, report.results, strict=True):
        model(ids_of(TEXTS[0])[:, :-1], **{CACHE_ARGUMENT: (shorter := CompressedTensorsCache(config))})
        # Centres and exact tokens count too, spread over the longest window.
        assert result.bytes_per_token == round(shorter.stats().used_bytes / 39)
        assert result.bits_per_value == pytest.approx(
            16 * shorter.stats().used_bytes / 39 / report.baseline.bytes_per_token
        )
    assert report.baseline.bytes_per_token == 2 * report[1].bytes_per_token
    assert (report.baseline.bits_per_value, report[1].bits_per_value) == (16, 8)


def test_a_prompt_is_read_exactly_and_not_predicted():
    model, wrong = tiny_model(), Config("int8", [[1e-6]] * 2, [[1e-6]] * 2)
    report = evaluate(model, TOKENIZER, some_texts(30), [wrong, "rotated-q4_0"], prompt_length=29, progress=False)
    assert (report.tokens, report[0].kl, report[1].kl) == (1, 0, 0)
    assert evaluate(model, TOKENIZER, some_texts(30), wrong, prompt_length=20, progress=False).tokens == 10


@pytest.mark.parametrize(
    ("name", "error", "bits"),
    [
        ("per-token-int8", 0.0059, 8.5),
        ("min-max-int8", 0.0052, 8.5),
        ("min-max-int4", 0.089, 4.5),
        ("rotated-q8_0", 0.0054, 8.5),
        ("rotated-q4_0", 0.086, 4.5),
    ],
)
def test_a_simulated_format_has_the_error_of_its_grid(name, error, bits):
    """A step is the expected range of 64 or 32 normal samples over the levels, and rounding leaves step / √12."""
    states = torch.randn(1000, 64, generator=torch.Generator().manual_seed(0))
    assert (PEERS[name].round_trip(states) - states).std() == pytest.approx(error, rel=0.04)
    assert PEERS[name].bytes_per_head(64) == 8 * bits
    assert not PEERS[name].round_trip(states * 0).any()
    report = evaluated(tiny_model(), [None, name])
    assert report[0].kl == 0 < report[name].kl


def test_the_standard_error_allows_for_correlated_neighbours():
    independent = torch.randn(10_000, generator=torch.Generator().manual_seed(0))
    assert standard_error(independent) == pytest.approx(0.01, rel=0.15)
    assert standard_error(independent[:1000].repeat_interleave(10)) == pytest.approx(1000**-0.5, rel=0.15)


def test_progress_bar(capsys):
    evaluate(tiny_model(), TOKENIZER, TEXTS, INT8, max_tokens=90)
    assert "90/90" in capsys.readouterr().err


def test_table_and_json():
    model = tiny_model()
    report = evaluated(model, [INT8, INT8, fitted(model, symmetric=False), fitted(model, strategy="tensor")])
    names = ["int8 dynamic", "int8 dynamic (2)", "int8 per head with zero points", "int8 per tensor"]
    for line, name in zip(str(report).splitlines()[2:], names, strict=False):
        assert line.startswith(name) and f"{report[name].kl:.2e}" in line
    content = json.loads(report.to_json())
    assert (content["format_version"], content["tokens"]) == (1, 97)
    assert [(result["name"], result["kl"]) for result in content["results"]] == [(n, report[n].kl) for n in names]
    assert json.loads(evaluated(model, INT8, ["w0 w1"]).to_json())["results"][0]["kl_standard_error"] is None


def test_the_plot_shows_the_figures_and_names_stay_text():
    pytest.importorskip("matplotlib")
    name = "_$\\broken{$ \x1b[31m<b>"
    report = evaluated(tiny_model("lfm2"), {name: Config("int8", [[], [0.01]], [[], [0.01]]), "dynamic": INT8})
    figure = report.plot()
    assert figure._repr_png_().startswith(b"\x89PNG")
    divergence, keys, *_ = figure.axes
    assert [line.get_xydata().tolist() for line in divergence.lines] == [
        [[result.bits_per_value, result.kl]] for result in report.results
    ]
    labels = [label.get_text() for label in divergence.get_yticklabels(which="both")]
    labels = [label.replace("\N{MINUS SIGN}", "-") for label in labels if label]
    assert labels and labels == [f"{float(label):.2e}" for label in labels]  # As the table writes KL.
    assert keys.images[0].get_array().T.tolist() == [[0, 0], list(report[0].clipped_keys[1])]
    assert divergence.get_legend().get_texts()[0].get_text() == "_$\\broken{$ \\x1b[31m<b>"
    assert "\x1b" not in str(report)


@pytest.mark.parametrize(
    ("configs", "texts", "cause"),
    [
        (["int7"], TEXTS, "`configs` must hold"),
        ({"baseline": INT8}, TEXTS, "is taken"),
        ([Config("int8", [[1.0]], [[1.0]])], TEXTS, "another model"),
        ([Config("int8", [[1.0] * 3] * 2, [[1.0] * 3] * 2)], TEXTS, "heads"),
        ([INT8], ["w0", "w1"], "nothing to predict"),
    ],
)
def test_bad_arguments(configs, texts, cause):
    with pytest.raises(ValueError, match=cause):
        evaluated(tiny_model(), configs, texts)


@pytest.mark.hub
@pytest.mark.slow
def test_our_scales_beat_llm_compressors_on_unseen_text():
    lines = shared_path("data", "wikitext-2-test.txt").read_text(encoding="utf-8").splitlines()
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    options = {"max_length": 64, "max_tokens": 512, "progress": False}
    ours = calibrate(model, tokenizer, ["\n".join(lines[2000:2100])], **options)
    theirs = Config.from_pretrained(shared_path("checkpoints", "smollm2_fp8_head"))
    report = evaluate(model, tokenizer, ["\n".join(lines[:100])], [ours, theirs], **options)
    assert 0 < report[0].kl < report[1].kl


def test_a_name_or_a_dict_stands_for_its_config():
    named, as_dict, as_config = evaluated(tiny_model(), ["int8", {"dtype": "int8"}, INT8], TEXTS).results
    assert named.name == "int8 dynamic" and named.kl == as_dict.kl == as_config.kl > 0
    assert evaluated(tiny_model(), INT8.to_dict(), TEXTS).results == (named,)
