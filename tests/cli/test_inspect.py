import json

import pytest

from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config

from ..checkpoint.builders import KEY_SCALES, VALUE_SCALES, checkpoint, head_scales, per_layer, scheme
from .running import error_of, output_of

ZERO_POINTS = per_layer("k_zero_point", [[1, 2]] * 2) | per_layer("v_zero_point", [[3, 4]] * 2)


def test_text(tmp_path, capsys):
    assert output_of(capsys, "inspect", checkpoint(tmp_path)).splitlines() == [
        "Producer         llm-compressor",
        "Scheme           fp8, static, per head, symmetric",
        "Bytes per token  128 quantized, 256 unquantized",
        "vLLM             accepts it",
        "Caveat           vLLM starts on per-head scales only on Hopper GPUs or later, and SGLang ignores them. "
        "For other GPUs or for SGLang, calibrate with `--strategy tensor`.",
        "",
        "Layer  Key scales  Value scales",
        "    0  0.5 0.25    3 0.75",
        "    1  0.125 2     1.5 0.0625",
    ]


def test_json(tmp_path, capsys):
    checkpoint(tmp_path, scheme(type="int", symmetric=False), head_scales() | ZERO_POINTS)
    assert json.loads(output_of(capsys, "inspect", tmp_path, "--json")) == {
        "format_version": 1,
        "producer": "llm-compressor",
        "dtype": "int8",
        "dynamic": False,
        "balanced": False,
        "layer_dtypes": {},
        "strategy": "attn_head",
        "symmetric": False,
        "bytes_per_token": {"quantized": 128, "unquantized": 256},
        "vllm": {"accepted": False, "reason": "its cache is 8-bit float, not int8"},
        "warning": None,
        "key_scales": [[0.5, 0.25], [0.125, 2]],
        "value_scales": [[3, 0.75], [1.5, 0.0625]],
        "key_zero_points": [[1, 2]] * 2,
        "value_zero_points": [[3, 4]] * 2,
    }


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"symmetric": False}, ["with zero points", "does not accept it: it takes no zero points", "Key zero points"]),
        ({"dynamic": True, "strategy": "group"}, ["dynamic, per group", "160 quantized", "Warning"]),
        ({"dynamic": True, "strategy": "tensor"}, ["does not accept it: it takes static scales only"]),
        ({"dynamic": True, "strategy": "\x1b[2J"}, ["per \\x1b[2j"]),
    ],
)
def test_other_schemes(tmp_path, capsys, changes, expected):
    output = output_of(capsys, "inspect", checkpoint(tmp_path, scheme(**changes), head_scales() | ZERO_POINTS))
    assert all(part in output for part in expected)


def test_scales_alone(tmp_path, capsys):
    Config("fp8", KEY_SCALES, VALUE_SCALES).save_pretrained(tmp_path)
    output = output_of(capsys, "inspect", tmp_path)
    assert all(part in output for part in ("hf-quant-cache", "per head", "unknown without", "does not accept"))


def test_a_checkpoint_without_a_scheme_gets_the_plan(tmp_path, capsys):
    verdict, table = output_of(capsys, "inspect", folder := checkpoint(tmp_path, {})).split("\n\n")
    assert "no KV cache scheme" in verdict and table == output_of(capsys, "plan", folder)
    assert json.loads(output_of(capsys, "inspect", folder, "--json"))["producer"] is None


def test_errors_are_one_line(tmp_path, capsys):
    assert "Found neither" in error_of(capsys, "inspect", tmp_path)
    assert "not a local folder" in error_of(capsys, "inspect", tmp_path / "missing")
