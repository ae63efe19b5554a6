import copy
import json
import math
from pathlib import Path

import pytest

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config

VERSION_1 = Path(__file__).parent / "checkpoint" / "version_1"
STATIC = Config(
    "int8",
    key_scales=[[0.1, 0.25], []],
    value_scales=[[3.0, 0.75], []],
    key_zero_points=[[-3, 7], []],
    layers=[["sliding_attention", 8, 1], ["conv", None, 1]],
)


@pytest.mark.parametrize("config", [STATIC, Config.dynamic("fp8_e5m2")])
def test_a_config_survives_copying_json_and_saving(tmp_path, config):
    assert hash(copy.deepcopy(config)) == hash(config)
    assert Config.from_dict(json.loads(json.dumps(config.to_dict()))) == config
    config.save_pretrained(tmp_path / "new" / "folder")
    assert Config.from_pretrained(tmp_path / "new" / "folder") == config


def test_version_1_is_what_is_read_and_written(tmp_path):
    assert Config.from_pretrained(VERSION_1) == STATIC
    STATIC.save_pretrained(tmp_path)
    [written] = tmp_path.iterdir()
    assert json.loads(written.read_text()) == json.loads((VERSION_1 / written.name).read_text()) | {"value_dtype": None}


def test_a_later_version_is_refused(tmp_path):
    (tmp_path / "kv_cache_config.json").write_text(json.dumps(STATIC.to_dict() | {"format_version": 4}))
    with pytest.raises(ValueError, match="`format_version` 4"):
        Config.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dtype": "int7"}, "Unknown cache dtype"),
        ({"backend": "quanto"}, "`backend` must be"),
        ({"bits": 8}, "Unknown cache config keys"),
        ({"key_scales": [[0.0, 1.0], []]}, r"`key_scales\[0\]` must be positive"),
        ({"value_scales": [[math.nan, 1.0], []]}, r"`value_scales\[0\]` must be positive"),
        ({"value_scales": [1.0, 1.0]}, "one list of numbers per layer"),
        ({"value_scales": None}, "the same layers"),
        ({"key_zero_points": [[0], []]}, "one entry for each"),
        ({"key_zero_points": [[0, 128], []]}, "within int8's range"),
        ({"layers": [3]}, "`layers` must hold"),
    ],
)
def test_bad_fields_are_named(changes, cause):
    with pytest.raises(ValueError, match=cause):
        Config.from_dict(STATIC.to_dict() | changes)


def test_a_layer_without_scales_never_gets_a_default():
    keys, values = STATIC._schemes(0)
    assert (keys.scales, keys.zero_points, values.scales, values.zero_points) == ((0.1, 0.25), (-3, 7), (3, 0.75), None)
    for layer in (1, 2):
        with pytest.raises(ValueError, match=f"no scales for layer {layer}"):
            STATIC._schemes(layer)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("int4", Config("int4")),
        ("int8/int4", Config("int8", value_dtype="int4")),
        ({"dtype": "int8/int4"}, Config("int8", value_dtype="int4")),
        (STATIC.to_dict(), STATIC),
    ],
)
def test_a_cache_takes_a_name_or_a_dict(given, expected):
    assert CompressedTensorsCache(given).config == expected


@pytest.mark.parametrize(
    ("given", "cause"), [("int7", "Unknown cache dtype"), ("int8/", "Unknown cache dtype"), (8, "format's name")]
)
def test_what_is_no_config_is_refused(given, cause):
    with pytest.raises(ValueError, match=cause):
        CompressedTensorsCache(given)
