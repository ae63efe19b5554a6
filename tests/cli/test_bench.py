import json

import pytest

from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache.cli import main

from .running import error_of, output_of

TOY = ("bench", "random-toy", "--device", "cpu", "--rounds", 2)


def test_steps_are_reported_as_a_table_json_and_a_plot(capsys, tmp_path):
    files = ("--json", tmp_path / "results.json", "--plot", tmp_path / "steps.png")
    caches = ["int8", "int8-unfused", "dynamic", "static"]
    output = output_of(capsys, *TOY, "--prefill", 40, "--decode", "2x4096", "1x50x4", "--caches", *caches, *files)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["environment"]["torch"] in output
    assert [row["cache"] for row in results["prefill"]] == caches
    assert [(row["step"], row["cache"]) for row in results["decode"]] == [(s, c) for s in (1, 4) for c in caches]

    ours, unfused, dynamic, _ = results["decode"][:4]
    assert (ours["route"], unfused["route"], dynamic["route"]) == ("cpu, fused", "cpu, dequantized", None)
    assert dynamic["relative_time"] == dynamic["ms"]["median"] / ours["ms"]["median"]
    assert dynamic["cache_bytes"] == 2 * 2 * 4096 * 32 * 4  # Sides, sequences, tokens, width, bytes.
    assert 0.25 < ours["cache_bytes"] / dynamic["cache_bytes"] < 0.35
    assert ours["peak_bytes"] < dynamic["cache_bytes"] < unfused["peak_bytes"]
    assert (tmp_path / "steps.png").read_bytes().startswith(b"\x89PNG")


def test_kernels_are_timed_beside_sdpa_and_a_copy(capsys, tmp_path):
    output_of(capsys, *TOY, "--kernel", "1x2x2x32x300", "--json", tmp_path / "results.json")
    results = json.loads((tmp_path / "results.json").read_text())
    ours, sdpa = results["kernel"][0], results["kernel"][-1]
    assert (ours["kernel"], sdpa["kernel"][:4]) == ("int8", "sdpa")
    assert ours["speed_over_sdpa"] == sdpa["ms"]["median"] / ours["ms"]["median"]
    assert results["copy"][0]["gb_per_s"] > 0
    assert [row["kernel"] for row in results["kernel"][:5]] == ["int8", "fp8", "int4", "int3", "int2"]
    assert sdpa["speed_over_int8"] == ours["ms"]["median"] / sdpa["ms"]["median"]
    assert sdpa["share_of_read"] / ours["share_of_read"] == pytest.approx(sdpa["gb_per_s"] / ours["gb_per_s"])


def test_long_steps_on_a_fixed_cache_and_a_saved_config_build_no_float_history(capsys, tmp_path):
    Config.dynamic("int2").save_pretrained(tmp_path / "saved")
    caches = ("--caches", "int8-fixed", tmp_path / "saved", "--json", tmp_path / "results.json")
    output_of(capsys, "bench", "random-attention", *TOY[2:], "--decode", "1x2048x17", *caches)
    fixed, saved = json.loads((tmp_path / "results.json").read_text())["decode"]
    assert fixed["route"] == saved["route"] == "cpu, fused"
    assert 0.25 < saved["cache_bytes"] / fixed["cache_bytes"] < 0.35
    assert fixed["peak_bytes"] < 1.5 * fixed["cache_bytes"]


def test_bad_requests_stop_before_measuring(capsys, tmp_path):
    assert "no folder" in error_of(capsys, *TOY, "--json", tmp_path / "missing" / "results.json")
    assert "--decode" in error_of(capsys, *TOY, "--prefill", 8, "--plot", tmp_path / "steps.png")
    assert "image file" in error_of(capsys, *TOY, "--plot", tmp_path / "steps.txt")
    with pytest.raises(SystemExit):
        main(["bench", "--decode", "8000"])
    assert "BATCHxCONTEXT" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["bench", "--caches", "int7"])
    assert "neither a folder" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "name", "existing"),
    [("--plot", "steps.png", "steps.png"), ("--plot", "steps", "steps.png"), ("--json", "a.json", "a.json")],
)
def test_a_users_file_is_replaced_only_when_asked(capsys, tmp_path, flag, name, existing):
    (tmp_path / existing).write_bytes(mine := b'{"environment": {"cpu": 4}}')
    command = (*TOY, "--decode", "1x8", "--caches", "dynamic", flag, tmp_path / name)
    assert "--overwrite" in error_of(capsys, *command)
    assert (tmp_path / existing).read_bytes() == mine
    output_of(capsys, *command, "--overwrite")
    assert (tmp_path / existing).read_bytes() != mine


def test_an_empty_file_and_earlier_results_are_replaced(capsys, tmp_path):
    (file := tmp_path / "results.json").touch()
    for context in (8, 9):
        output_of(capsys, *TOY, "--decode", f"1x{context}", "--caches", "dynamic", "--json", file)
        assert json.loads(file.read_text())["decode"][0]["context"] == context


def test_without_a_gpu_its_figures_say_so(capsys, monkeypatch):
    monkeypatch.setattr("hf_quant_cache.bench.gpu_steps.time_host", lambda *_: [{"cache": "int4", "host_us": 12.34}])
    output = output_of(capsys, "bench", "--device", "cpu", "--gpu", "--caches", "int4")
    assert output.count("needs a GPU") == 3 and "12.3" in output
