import json
import multiprocessing
import os
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache.cache import cache_file
from hf_quant_cache.formats import unrotate

SAMPLES = Path(__file__).parent / "saved"
LAYERS = [["full_attention", None, 1], ["sliding_attention", 4, 1], ["linear_attention", None, 1]]
CONFIGS = {
    "dynamic-int8": Config("int8", layers=LAYERS),
    "dynamic-int8-int4": Config("int8", layers=LAYERS, value_dtype="int4"),
    "static-fp8": Config("fp8", [[0.01, 0.02], [0.03], []], [[0.04], [0.05, 0.06], []], layers=LAYERS),
}
KEYS = torch.linspace(-2, 3, 2 * 2 * 6 * 8).view(2, 2, 6, 8).bfloat16()
VALUES = -KEYS[..., :4]


def sample(name, **options):
    cache = CompressedTensorsCache(CONFIGS[name], **options)
    for layer in range(2):
        cache.update(KEYS, VALUES, layer)
    cache.update_conv_state(KEYS[:, 0].mT, 2, conv_kernel_size=4)
    cache.update_recurrent_state(VALUES.float(), 2)
    return cache


@pytest.mark.parametrize(("version", "name"), [(1, "dynamic-int8"), (1, "static-fp8"), (2, "dynamic-int8-int4")])
def test_files_of_every_format_version_open_and_go_on(version, name, tmp_path):
    CompressedTensorsCache.load(SAMPLES / f"v{version}-{name}.safetensors").save(tmp_path / "again")
    cache = CompressedTensorsCache.load(tmp_path / "again")
    assert (cache.config, cache.get_seq_length(0), cache.get_seq_length(1)) == (CONFIGS[name], 6, 6)
    tolerance = {"rtol": 0.07, "atol": 0.0} if "fp8" in name else {"rtol": 0.0, "atol": 0.02}
    for layer, held in zip(cache.layers, (6, 3), strict=False):
        torch.testing.assert_close(layer.keys, KEYS[:, :, -held:], **tolerance)
        torch.testing.assert_close(layer.values, VALUES[:, :, -held:], **tolerance)
    assert torch.equal(cache.layers[2].conv_states[0], KEYS[:, 0, -4:].mT)
    assert torch.equal(cache.layers[2].recurrent_states[0], VALUES.float())
    assert cache.has_previous_state(2)
    keys, _ = cache.update(KEYS, VALUES, 0)
    torch.testing.assert_close(keys + 0, KEYS.repeat(1, 1, 2, 1), **tolerance)


@pytest.mark.parametrize("version", [2, 3, 4])
def test_saved_codes_are_not_quantized_again(version, tmp_path):
    """The states are what the release that wrote the file read: keys with a large offset, padded, and cropped."""
    states = load_file(SAMPLES / "long-int4-states.safetensors")
    CompressedTensorsCache.load(SAMPLES / f"v{version}-long-int4.safetensors").save(tmp_path / "again")
    cache = CompressedTensorsCache.load(tmp_path / "again")
    for index, layer in enumerate(cache.layers):
        for name in ("keys", "values"):
            torch.testing.assert_close(getattr(layer, name), states[f"{index}.{name}"], rtol=0, atol=1e-3)
    new = states["0.keys"][:, :, 10:70]
    cache.update(new, new, 0)
    assert (cache.layers[0].keys[:, :, -60:] - new).std() < 0.1


def test_a_killed_save_leaves_no_copy_behind_the_next(tmp_path):
    def save_and_die():
        os.replace = os.rename = lambda *_: os._exit(9)
        cache.save(tmp_path / "cache")

    cache = sample("static-fp8")
    child = multiprocessing.get_context("fork").Process(target=save_and_die)
    child.start()
    child.join()
    assert child.exitcode == 9 and any(path.stat().st_size > 1000 for path in tmp_path.rglob("new*"))
    cache.save(tmp_path / "other")
    assert list(tmp_path.rglob("*")) == [tmp_path / "other"]


@pytest.mark.parametrize("max_cache_len", [None, 999])
def test_a_loaded_sliding_layer_can_be_cropped_like_any(max_cache_len, tmp_path):
    cache, states = CompressedTensorsCache(Config("int8", layers=LAYERS[1:2]), max_cache_len), torch.randn(1, 2, 500, 8)
    cache.update(states, states, 0)
    cache.save(tmp_path / "cache")
    loaded = CompressedTensorsCache.load(tmp_path / "cache")
    for each in (cache, loaded):
        each.crop(-96)
    assert torch.equal(loaded.layers[0].keys, cache.layers[0].keys)


def test_any_flipped_byte_is_noticed_or_harmless(tmp_path):
    sample("dynamic-int8-int4").save(file := tmp_path / "cache")
    content, expected, refused = file.read_bytes(), CompressedTensorsCache.load(file).layers[0].keys, 0
    for position in range(0, len(content), 29):
        file.write_bytes(content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :])
        try:
            assert torch.equal(CompressedTensorsCache.load(file).layers[0].keys, expected)
        except ValueError:
            refused += 1
    assert refused > len(content) // 29 - 3


def test_loading_allocates_no_more_than_the_file_holds(tmp_path):
    sample("dynamic-int8", max_cache_len=50).save(file := tmp_path / "cache")
    edited(lambda tensors, metadata, contents: contents["options"].update(max_cache_len=10**8))(file)
    cache = CompressedTensorsCache.load(file)
    assert cache.get_max_length(0) == 10**8
    assert cache.stats().allocated_bytes < 50_000


def test_the_file_holds_the_logical_layout_and_the_options(tmp_path):
    cache = sample("dynamic-int8", max_cache_len=50, fused_attention=False)
    cache.save(tmp_path / "cache")
    tensors = {name.removeprefix("layers.0.values."): tensor for name, tensor in load_file(tmp_path / "cache").items()}
    assert (tensors["codes"].dtype, tensors["codes"].shape) == (torch.int8, VALUES.shape)
    values = (tensors["codes"].float() - tensors["zero_points"][..., None]) * tensors["scales"][..., None]
    values += tensors["centres"] * tensors["centre_scales"][..., None] * tensors["is_centred"][..., None]
    exact = (tensors["exact"] * tensors["exact_scales"][..., None])[:, :, 4:10]
    for rotated, tolerance in ((values, 0.03), (exact, 1e-3)):
        torch.testing.assert_close(unrotate(rotated, 4), VALUES.float(), rtol=0, atol=tolerance)
    loaded = CompressedTensorsCache.load(str(tmp_path / "cache"))
    keys, _ = loaded.update(KEYS[:, :, :1], VALUES[:, :, :1], 0)
    assert (type(keys), keys.shape[2]) == (torch.Tensor, 50)


def test_an_empty_cache_round_trips(tmp_path):
    CompressedTensorsCache(Config.dynamic("fp8")).save(tmp_path / "cache")
    cache = CompressedTensorsCache.load(tmp_path / "cache")
    assert (cache.config.dtype, cache.get_seq_length()) == ("fp8", 0)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"max_cache_len": 50}])
def test_a_loaded_cache_follows_the_model_to_its_device(tmp_path, options):
    sample("dynamic-int8", **options).save(tmp_path / "cache")
    cache = CompressedTensorsCache.load(tmp_path / "cache")
    before = cache.layers[0].keys
    keys, _ = cache.update(KEYS.cuda(), VALUES.cuda(), 0)
    assert cache.layers[0].backend == "triton"
    assert torch.equal(keys[:, :, :12].cpu(), torch.cat([before, before], 2))


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def fail_halfway(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    (tmp_path / "cache").write_bytes(b"old")
    monkeypatch.setattr(cache_file, "save_file", fail_halfway)
    with pytest.raises(OSError, match="No space"):
        sample("static-fp8").save(tmp_path / "cache")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"cache": b"old"}


def edited(change):
    def edit(path):
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
        tensors, contents = (
            {name: tensor.clone() for name, tensor in load_file(path).items()},
            json.loads(metadata["cache"]),
        )
        change(tensors, metadata, contents)
        metadata["cache"] = json.dumps(contents)
        save_file(tensors, path, metadata | {"sha256": cache_file._checksum(metadata, sorted(tensors.items()))})

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-10]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: torch.save({"keys": KEYS}, path), "not a safetensors file"),
        (lambda path: save_file({"weight": KEYS}, path), "not one that"),
        (edited(lambda tensors, metadata, contents: metadata.update(version="5")), "version 5.*Upgrade"),
        (edited(lambda tensors, metadata, contents: tensors.pop("layers.1.keys.scales")), "layers.1.keys.scales"),
        (edited(lambda tensors, metadata, contents: tensors.update({"layers.0.keys.codes": KEYS})), "4-D int8"),
        (edited(lambda tensors, metadata, contents: contents["layers"][0].update(length=9)), "6 tokens.*length 9"),
        (edited(lambda tensors, metadata, contents: contents["layers"].extend([{}] * 10_000)), "10000 layers"),
        (edited(lambda tensors, metadata, contents: contents["layers"][0].update(widths=[8, 1])), "of width 1"),
        (edited(lambda tensors, metadata, contents: contents["layers"][0].update(first=[0])), "valid positions"),
        (edited(lambda tensors, metadata, contents: contents["layers"][0].update(rotations=[3, 4])), "rotation of 3"),
        (edited(lambda tensors, metadata, contents: contents["layers"][1].update(length=2**40)), "do not fit"),
        (edited(lambda tensors, metadata, contents: contents["layers"][1].clear()), "does not describe"),
        (edited(lambda tensors, metadata, contents: contents["options"].update(max_cache_len=5)), "6 tokens do not"),
        (edited(lambda tensors, metadata, contents: tensors.update({"layers.0.keys.centres": KEYS})), "centres is not"),
        (edited(lambda tensors, metadata, contents: contents.pop("options")), "description is damaged"),
    ],
)
def test_bad_files_are_named(tmp_path, damage, message):
    sample("dynamic-int8").save(tmp_path / "mine.cache")
    damage(tmp_path / "mine.cache")
    with pytest.raises(ValueError, match=rf"mine\.cache.*{message}"):
        CompressedTensorsCache.load(tmp_path / "mine.cache")
