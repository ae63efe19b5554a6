import json
import math

import pytest
import torch

from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache.checkpoint import files

from .builders import KEY_SCALES, LLAMA, checkpoint, head_scales, scheme, sharded_checkpoint, write_json

NAME = "model.layers.1.self_attn.v_scale"


@pytest.mark.parametrize("row", [None, [0.0, 1.0], [1.0, -1.0], [math.nan, 1.0], [1.0, math.inf], [1.0], [1.0] * 4])
def test_an_unusable_scale_is_named_with_the_way_out(tmp_path, row):
    tensors = head_scales() | {NAME: torch.tensor(row or [])}
    if row is None:
        del tensors[NAME]
    with pytest.raises(ValueError, match=f"`{NAME}`.*calibrate"):
        Config.from_pretrained(checkpoint(tmp_path, tensors=tensors))


@pytest.mark.parametrize(
    ("config", "tensors", "model", "cause"),
    [
        (scheme(), {}, LLAMA, "no `k_scale`"),
        (scheme(), None, LLAMA | {"num_hidden_layers": 3}, "`model.layers.2.self_attn.k_scale` is missing"),
        (scheme(type="int", symmetric=False), None, LLAMA, "k_zero_point` is missing"),
        (scheme(strategy="tensor"), None, LLAMA, "holds 2 values.*call for 1"),
        (scheme(), head_scales() | {NAME: torch.ones(2**15)}, LLAMA, "over 65,536 bytes"),
        (scheme(), head_scales() | head_scales("other.layers.{}.attn"), LLAMA, "which of these is the language model"),
        (scheme(), None, LLAMA | {"num_hidden_layers": 10**9}, "The limit is 1 to 4096"),
        (scheme(), None, LLAMA | {"num_attention_heads": "four"}, "does not describe"),
        ({"quantization_config": "fp8"}, None, LLAMA, "`quantization_config` is not as"),
    ],
)
def test_a_checkpoint_that_contradicts_itself(tmp_path, config, tensors, model, cause):
    with pytest.raises(ValueError, match=cause):
        Config.from_pretrained(checkpoint(tmp_path, config, tensors, model))


@pytest.mark.parametrize("kept", [0, 5, 40, -1])
def test_a_truncated_file(tmp_path, kept):
    weights = checkpoint(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
        Config.from_pretrained(tmp_path)


@pytest.mark.parametrize("shard", ["../beside/model.safetensors", "..\\beside\\model.safetensors", "absolute"])
def test_an_index_that_points_outside_its_folder(tmp_path, shard):
    beside = checkpoint(tmp_path / "beside") / "model.safetensors"
    folder = sharded_checkpoint(tmp_path / "model", {})
    weight_map = dict.fromkeys(head_scales(), str(beside) if shard == "absolute" else shard)
    write_json(folder / "model.safetensors.index.json", {"weight_map": weight_map})
    with pytest.raises(ValueError, match="points outside its folder"):
        Config.from_pretrained(folder)


def test_only_shards_with_scales_are_needed(tmp_path):
    sharded_checkpoint(tmp_path, {"a.safetensors": {"lm_head.weight": torch.ones(1)}, "b.safetensors": head_scales()})
    (tmp_path / "a.safetensors").unlink()
    assert Config.from_pretrained(tmp_path).key_scales == KEY_SCALES
    (tmp_path / "b.safetensors").unlink()
    with pytest.raises(ValueError, match=r"Cannot find b\.safetensors"):
        Config.from_pretrained(tmp_path)


def test_pickled_weights_are_never_opened(tmp_path):
    (checkpoint(tmp_path) / "model.safetensors").unlink()
    torch.save(head_scales(), tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="never pickled"):
        Config.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"a":\n,}', "not valid JSON.*line 2"),
        (b"[]", "JSON object"),
        (b"[" * 10**5, "not valid JSON"),
        (None, "16 MiB"),
    ],
    ids=["broken", "list", "nested", "large"],
)
def test_a_bad_config_file(tmp_path, content, cause):
    (checkpoint(tmp_path) / "config.json").write_bytes(content or b" " * (files.MAX_CONFIG_BYTES + 1))
    with pytest.raises(ValueError, match=cause):
        Config.from_pretrained(tmp_path)


def test_a_config_saved_on_windows(tmp_path):
    text = json.dumps(LLAMA | scheme(), indent=2)
    (checkpoint(tmp_path) / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert Config.from_pretrained(tmp_path).key_scales == KEY_SCALES


def test_a_path_that_is_no_checkpoint(tmp_path):
    with pytest.raises(ValueError, match="not a local folder"):
        Config.from_pretrained(tmp_path / "missing")
    with pytest.raises(ValueError, match=r"neither config\.json"):
        Config.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="not a folder"):
        Config.from_pretrained(checkpoint(tmp_path) / "config.json")


def test_weights_are_not_read(tmp_path, monkeypatch):
    checkpoint(tmp_path, tensors=head_scales() | {"lm_head.weight": torch.zeros(2**20)})
    sizes, read = [], files._read_local
    monkeypatch.setattr(
        files, "_read_local", lambda path, start, stop: sizes.append(stop - start) or read(path, start, stop)
    )
    assert Config.from_pretrained(tmp_path).key_scales == KEY_SCALES
    assert 0 < sum(sizes) < 1000
