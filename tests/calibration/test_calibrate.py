import gc
import json

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, DynamicCache

from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache import calibrate
from hf_quant_cache._compat import CACHE_ARGUMENT

from .subjects import FAMILIES, some_texts, tiny_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
TEXTS = some_texts(30, 3, 17)


def calibrated(model, texts=TEXTS, **options):
    return calibrate(model, TOKENIZER, texts, **{"progress": False} | options)


@pytest.mark.parametrize("strategy", ["attn_head", "tensor"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "youtu"])
def test_scales_cover_what_a_stock_cache_holds_without_padding(family, strategy):
    model = tiny_model(family)
    config = calibrated(model, strategy=strategy, method="minmax")
    caches = [DynamicCache() for _ in TEXTS]
    for text, cache in zip(TEXTS, caches, strict=True):
        model(TOKENIZER(text, return_tensors="pt").input_ids, **{CACHE_ARGUMENT: cache})
    for layer in range(2):
        for side, scales in (("keys", config.key_scales), ("values", config.value_scales)):
            states = torch.cat([getattr(cache.layers[layer], side) for cache in caches], dim=2).detach()
            extremes = states.abs().amax((0, 2, 3) if strategy == "attn_head" else (0, 1, 2, 3)).reshape(-1)
            ratios = torch.tensor(scales[layer]) * 448 / extremes
            assert len(scales[layer]) == len(extremes)
            assert ((ratios > 1 - 1e-6) & (ratios < 1.01)).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_generate_runs_on_the_scales_of_every_family(family):
    model = tiny_model(family)
    config = calibrated(model, dtype="int8", symmetric=False)
    expected = {"lfm2": [False, True], "gemma3n_text": [True, True, False]}.get(family, [True, True])
    assert [bool(row) for row in config.key_zero_points] == expected
    output = model.generate(
        torch.tensor([[5, 6, 7]]),
        cache_implementation="quantized",
        cache_config=config,
        min_new_tokens=3,
        max_new_tokens=3,
        return_dict_in_generate=True,
    )
    cache = getattr(output, CACHE_ARGUMENT)
    stats = getattr(cache, "self_attention_cache", cache).stats()
    assert stats.backend == "cpu"
    assert stats.dequantized_calls if family == "diffllama" else stats.fused_calls  # It splits its values.


def test_files_rows_and_order_make_no_difference(tmp_path):
    model, file = tiny_model(), tmp_path / "texts.txt"
    file.write_text("\n\n".join(TEXTS), encoding="utf-8-sig", newline="\r\n")
    expected = calibrated(model)
    assert calibrated(model, file) == expected
    assert calibrated(model, [{"body": text} for text in reversed(TEXTS)], column="body") == expected
    assert calibrated(model, TEXTS[:1]) != expected


def test_a_hugging_face_data_set(tmp_path):
    file = tmp_path / "rows.jsonl"
    file.write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    dataset = pytest.importorskip("datasets").Dataset.from_json(str(file), cache_dir=tmp_path / "cache")
    model = tiny_model()
    assert calibrated(model, dataset) == calibrated(model, dataset["text"]) == calibrated(model)


def test_windows_stay_within_the_models_positions():
    model, texts = tiny_model("gpt2"), some_texts(150)
    assert calibrated(model, texts) == calibrated(model, texts, max_length=64)


def test_with_no_texts_the_model_samples_its_own():
    model, lengths = tiny_model(), []
    model.register_forward_pre_hook(lambda _, __, inputs: lengths.append(inputs["input_ids"].shape), with_kwargs=True)
    random_state = torch.get_rng_state()
    config = calibrated(model, None, max_length=16, max_tokens=100)
    assert [tokens for _, tokens in lengths if tokens > 1] == [16] * 6 + [4]
    assert config == calibrated(model, None, max_length=16, max_tokens=100)
    assert torch.equal(torch.get_rng_state(), random_state)
    ratios = torch.tensor(config.value_scales) / torch.tensor(calibrated(model).value_scales)
    assert ((ratios > 1 / 3) & (ratios < 3)).all()


def test_a_checkpoints_own_rounding_is_off_while_calibrating_and_back_afterwards(tmp_path):
    Config("int8", [[1e-4]] * 2, [[1e-4]] * 2).save_pretrained(tmp_path, tiny_model())
    hooked, ids = AutoModelForCausalLM.from_pretrained(tmp_path).train(), torch.tensor([[5, 6, 7]])
    before = hooked(ids).logits
    assert calibrated(hooked) == calibrated(tiny_model())
    with pytest.raises(ValueError, match="must be a text"):
        calibrated(hooked, [TEXTS[0], 7])
    assert all(module.training for module in hooked.modules())
    assert torch.equal(hooked(ids).logits, before)
    assert not torch.allclose(tiny_model()(ids).logits, before)


def test_memory_does_not_grow_with_the_texts():
    live_elements = []

    def texts():
        for index, text in enumerate(some_texts(*[20] * 31)):
            if index in (3, 30):
                gc.collect()
                live_elements.append(sum(item.numel() for item in gc.get_objects() if type(item) is torch.Tensor))
            yield text

    calibrated(tiny_model(), texts())
    assert live_elements[0] == live_elements[1] > 0


def test_progress_bar(capsys):
    calibrated(tiny_model(), progress=True, max_tokens=40)
    assert "40/40" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtype": "int7"}, "Unknown cache dtype"),
        ({"dtype": "int3"}, "needs dynamic scales"),
        ({"strategy": "token"}, "Unknown strategy"),
        ({"method": "best"}, "Unknown method"),
        ({"max_tokens": 0}, "`max_tokens` must be"),
        ({"max_length": 1}, "at least 2"),
        ({"texts": []}, "no text to read"),
        ({"texts": ["", " \n"]}, "no text to read"),
    ],
)
def test_bad_arguments(options, cause):
    with pytest.raises(ValueError, match=cause):
        calibrated(tiny_model(), **options)


def test_unsuitable_models():
    model = tiny_model()
    with pytest.raises(ValueError, match="does not generate text"):
        calibrated(AutoModel.from_config(model.config))
    with pytest.raises(ValueError, match="Pass `texts`"):
        calibrated(tiny_model("t5"), None)
    model.model.layers[1].self_attn.v_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="values of layer 1 are not finite"):
        calibrated(model)
    model.resize_token_embeddings(8)
    with pytest.raises(ValueError, match="its own tokenizer"):
        calibrated(model)
