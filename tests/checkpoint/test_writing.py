import json

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlavaConfig, LlavaForConditionalGeneration

from hf_quant_cache import CompressedTensorsCache, calibrate
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache._compat import CACHE_ARGUMENT
from hf_quant_cache.checkpoint import writing

from ..calibration.subjects import saved_model, some_texts, tiny_model, tiny_tokenizer
from ..shared import shared_path
from .builders import KEY_SCALES, VALUE_SCALES, write_json

CONFIG = Config("fp8", KEY_SCALES, VALUE_SCALES)
IDS = torch.arange(3, 23)[None]


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def calibrated(model, **options):
    return calibrate(model, tiny_tokenizer(), some_texts(40), progress=False, **options)


def assert_plain_transformers_applies(config, folder, unquantized, auto=AutoModelForCausalLM, dtype=torch.float32):
    """compressed-tensors' own hook, with the scales as it loaded them, rounds exactly as our cache does."""
    model, loading = auto.from_pretrained(folder, dtype=dtype, attn_implementation="eager", output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    assert Config.from_pretrained(folder) == config
    with torch.no_grad():
        plain = model(IDS).logits
        assert torch.equal(plain, model(IDS, **{CACHE_ARGUMENT: CompressedTensorsCache(config)}).logits)
        unquantized.set_attn_implementation("eager")
        assert 0 < (plain - unquantized.to(dtype)(IDS).logits).norm() < 0.2 * plain.norm()


@pytest.fixture
def source(tmp_path):
    return saved_model(tmp_path / "source")


@pytest.mark.parametrize("model_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("dtype", "strategy", "symmetric"),
    [("fp8", "attn_head", True), ("int8", "tensor", True), ("int8", "attn_head", False), ("fp8", "tensor", False)],
)
def test_plain_transformers_loads_the_checkpoint(tmp_path, source, dtype, strategy, symmetric, model_dtype):
    config, before = calibrated(tiny_model(), dtype=dtype, strategy=strategy, symmetric=symmetric), contents(source)
    config.save_pretrained(tmp_path / "out", source)
    assert_plain_transformers_applies(config, tmp_path / "out", tiny_model(), dtype=model_dtype)
    declared = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]["kv_cache_scheme"]
    scheme = QuantizationArgs(**declared)
    assert (scheme.num_bits, scheme.strategy, scheme.symmetric, scheme.dynamic) == (8, strategy, symmetric, False)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tiny_tokenizer().chat_template
    assert contents(source) == before
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir()}) == 1


@pytest.mark.parametrize("family", ["opt", "gemma3_text", "lfm2", "gemma3n_text", "youtu"])
def test_other_families(tmp_path, family):
    model = tiny_model(family)
    config = calibrated(model, dtype="int8")
    config.save_pretrained(tmp_path, model)
    assert_plain_transformers_applies(config, tmp_path, model)


def test_a_multimodal_model(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    model = LlavaForConditionalGeneration(LlavaConfig(vision_config=vision, text_config=tiny_model().config)).eval()
    config = calibrated(model)
    config.save_pretrained(tmp_path, model)
    assert_plain_transformers_applies(config, tmp_path, model, LlavaForConditionalGeneration)


def test_gpt2_gets_scales_that_only_this_package_applies(tmp_path):
    config = calibrated(tiny_model("gpt2"))
    with pytest.warns(UserWarning, match="only hf_quant_cache applies"):
        config.save_pretrained(tmp_path, tiny_model("gpt2"))
    assert Config.from_pretrained(tmp_path) == config
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, tiny_model("gpt2")(IDS).logits
    )


@pytest.mark.parametrize("max_shard_size", ["1GB", "60KB"])
def test_new_scales_replace_all_of_the_old(tmp_path, max_shard_size):
    source = saved_model(tmp_path / "source", max_shard_size=max_shard_size)
    old, new = calibrated(tiny_model(), dtype="int8", symmetric=False), calibrated(tiny_model(), strategy="tensor")
    old.save_pretrained(tmp_path / "old", source)
    old.save_pretrained(tmp_path / "old")
    new.save_pretrained(tmp_path / "new", tmp_path / "old")
    assert_plain_transformers_applies(new, tmp_path / "new", tiny_model())
    assert all((tmp_path / "new" / shard.name).read_bytes() == shard.read_bytes() for shard in source.glob("model-*"))


@pytest.mark.parametrize("name", ["w4a16_kv_fp8", "w_fp8dyn_kv_fp8", "fp8_head_sharded"])
def test_a_real_checkpoint_keeps_its_weights(tmp_path, name):
    source = shared_path("checkpoints", name)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    config = calibrated(model, dtype="int8")
    config.save_pretrained(tmp_path, source)
    assert_plain_transformers_applies(config, tmp_path, model, dtype=torch.bfloat16)
    old, new = ({k: v for f in d.glob("*.safetensors") for k, v in load_file(f).items()} for d in (source, tmp_path))
    assert all(torch.equal(new[name].double(), old[name].double()) for name in old if "weight" in name)


def test_nothing_is_overwritten_unasked(tmp_path, source):
    other = Config("int8", KEY_SCALES, VALUE_SCALES)
    for folder, model in ((tmp_path / "scales", None), (tmp_path / "whole", source)):
        CONFIG.save_pretrained(folder, model)
        with pytest.raises(ValueError, match="already exists"):
            other.save_pretrained(folder, model)
        assert Config.from_pretrained(folder).dtype == "fp8"
        other.save_pretrained(folder, model, overwrite=True)
        assert Config.from_pretrained(folder).dtype == "int8"


def test_overwriting_spares_the_source_and_unrelated_folders(tmp_path, source):
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "thesis.txt").write_text("the only copy")
    before = contents(tmp_path)
    for folder in (source, tmp_path / "link", tmp_path):
        for model in (source, AutoModelForCausalLM.from_pretrained(source)):
            with pytest.raises(ValueError, match="holds the source"):
                CONFIG.save_pretrained(folder, model, overwrite=True)
    with pytest.raises(ValueError, match="not a checkpoint"):
        CONFIG.save_pretrained(tmp_path / "notes", source, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["earlier", "new"])
def test_an_interrupted_write_leaves_everything_as_it_was(tmp_path, source, monkeypatch, name):
    def interrupted(tensors, path, metadata):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    CONFIG.save_pretrained(tmp_path / "earlier", source)
    before = contents(tmp_path)
    monkeypatch.setattr(writing, "save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        CONFIG.save_pretrained(tmp_path / name, source, overwrite=True)
    assert contents(tmp_path) == before


def test_the_working_folder_can_be_the_output(tmp_path, source, monkeypatch):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    CONFIG.save_pretrained(".", source)
    assert Config.from_pretrained(".").key_scales == KEY_SCALES


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (Config.dynamic("int8"), "no scales"),
        (Config("fp8_e5m2", KEY_SCALES, VALUE_SCALES), "cannot declare a cache of fp8_e5m2"),
        (Config("fp8", KEY_SCALES[:1], VALUE_SCALES[:1]), "has 2 attention layers"),
        (Config("fp8", [[1, 2, 3]] * 2, [[1, 2, 3]] * 2), "has 2 KV heads"),
        (Config("int8", KEY_SCALES, VALUE_SCALES, [[0.5, 0]] * 2), "cannot hold"),
    ],
)
def test_a_config_that_does_not_fit_a_checkpoint(tmp_path, source, config, cause):
    with pytest.raises(ValueError, match=cause):
        config.save_pretrained(tmp_path / "out", source)
    assert not (tmp_path / "out").exists()


def test_weights_in_another_quantization_format_are_refused(tmp_path, source):
    write_json(source / "config.json", tiny_model().config.to_dict() | {"quantization_config": {"quant_method": "awq"}})
    with pytest.raises(ValueError, match="scales alone"):
        CONFIG.save_pretrained(tmp_path / "out", source)
