"""A model runs on the scales that came with its weights."""

import copy
import pickle
import shutil
from contextlib import contextmanager, nullcontext

import pytest
import torch
from transformers import AutoModelForCausalLM, pipeline

from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache.integration.cache_request import resolve
from hf_quant_cache.integration.patches import PATCHES

from ..calibration.subjects import saved_model, tiny_model, tiny_tokenizer
from ..checkpoint.builders import KEY_SCALES, VALUE_SCALES, scheme
from ..generation import OURS, cache_of

OWN = Config("int8", KEY_SCALES, VALUE_SCALES, key_zero_points=[[1, -2], [3, 0]], value_zero_points=[[0, 0]] * 2)
OTHER = Config("int8", VALUE_SCALES, KEY_SCALES)
load = AutoModelForCausalLM.from_pretrained


@contextmanager
def before_the_import():
    [hook] = (each for each in PATCHES if each.name == "_load_pretrained_model")
    hook.remove()
    try:
        yield
    finally:
        hook.install()


def write(folder, config, is_whole):
    """Another config comes with other weights."""
    shutil.rmtree(folder, ignore_errors=True)
    model = tiny_model()
    model.model.layers[1].self_attn.k_proj.weight.data *= 1 if config is OWN else 2
    if not is_whole:
        model.save_pretrained(folder)
    config.save_pretrained(folder, model if is_whole else None)
    return folder


def assert_has_own_scales(model):
    output = model.generate(torch.tensor([[3, 4]]), max_new_tokens=1, cache_config=OURS, return_dict_in_generate=True)
    config = cache_of(output).config
    assert (config.key_scales, config.key_zero_points) == (OWN.key_scales, OWN.key_zero_points)


@pytest.mark.parametrize("is_seen", [True, False])
@pytest.mark.parametrize("is_whole", [True, False])
@pytest.mark.parametrize("event", ["nothing", "subfolder", "chdir", "overwrite"])
def test_other_files_under_the_same_name(tmp_path, monkeypatch, event, is_whole, is_seen):
    write(tmp_path / "elsewhere" / "model", OTHER, is_whole)
    subfolder = "inner" if event == "subfolder" else ""
    write(tmp_path / "model", OTHER, is_whole)
    write(tmp_path / "model" / subfolder, OWN, is_whole)
    monkeypatch.chdir(tmp_path)
    with nullcontext() if is_seen else before_the_import():
        model = load("model", subfolder=subfolder, dtype=torch.bfloat16)
    if event == "chdir":
        monkeypatch.chdir("elsewhere")
    elif event == "overwrite":
        write(tmp_path / "model", OTHER, is_whole)
    if is_seen or is_whole or event == "nothing":
        assert_has_own_scales(model)
    else:
        with pytest.raises(ValueError, match="not this model's"):
            resolve(model, OURS)


@pytest.mark.parametrize("route", ["deepcopy", "pickle", "pipeline", "peft", "adapter"])
def test_the_scales_follow_the_model(tmp_path, route):
    folder = write(tmp_path / "model", OWN, is_whole=False)
    tiny_tokenizer().save_pretrained(folder)
    model = pipeline("text-generation", str(folder), device="cpu").model if route == "pipeline" else load(folder)
    if route in ("peft", "adapter"):
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    if route == "adapter":
        model.save_pretrained(tmp_path / "adapter")
        model = load(tmp_path / "adapter")
    shutil.rmtree(folder)
    if route == "deepcopy":
        model = copy.deepcopy(model)
    elif route == "pickle":
        assert b"hf_quant_cache." not in pickle.dumps(model)  # It opens without this package.
        model = pickle.loads(pickle.dumps(model))
    assert_has_own_scales(model)
    assert resolve(model, OURS)[0].key_scales == OWN.key_scales


def test_a_wrapper_does_not_hide_the_weights_of_a_model_that_was_not_seen_to_load(tmp_path):
    peft = pytest.importorskip("peft")
    with before_the_import():
        model = load(write(tmp_path, OWN, is_whole=False))
    wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules=["k_proj"]))
    assert resolve(wrapped, OURS)[0].key_scales == OWN.key_scales


def test_scales_saved_later_count_only_beside_the_weights_that_were_loaded(tmp_path):
    first, second = (load(saved_model(tmp_path / name)) for name in ("first", "second"))
    assert resolve(first, OURS)[0].is_dynamic
    OWN.save_pretrained(tmp_path / "first")
    assert_has_own_scales(first)
    write(tmp_path / "second", OTHER, is_whole=False)
    assert resolve(second, OURS)[0].is_dynamic


def test_scales_that_are_loaded_into_the_hook_replace_those_of_the_files(tmp_path):
    moved = Config("int8", VALUE_SCALES, KEY_SCALES, OWN.value_zero_points, OWN.key_zero_points)
    model = load(write(tmp_path / "other", moved, is_whole=True))
    assert resolve(model, OURS)[0].key_scales == VALUE_SCALES
    model.load_state_dict(load(write(tmp_path / "own", OWN, is_whole=True)).state_dict())
    assert_has_own_scales(model)


def test_the_files_scales_are_not_rounded_to_the_models_dtype(tmp_path):
    config = Config("int8", [[0.01]] * 2, [[0.03]] * 2)
    model = load(write(tmp_path, config, is_whole=True), dtype=torch.bfloat16)
    assert resolve(model, OURS)[0].key_scales == Config.from_pretrained(tmp_path).key_scales


def test_declared_scales_that_are_nowhere_are_not_replaced():
    model = tiny_model()
    model.config.update(scheme())
    with pytest.raises(ValueError, match="scales cannot be used"):
        resolve(model, OURS)


def test_a_models_folder_is_not_overwritten_after_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = load(saved_model("model"))
    monkeypatch.chdir("model")
    with pytest.raises(ValueError, match="holds the source"):
        OWN.save_pretrained(".", model, overwrite=True)
