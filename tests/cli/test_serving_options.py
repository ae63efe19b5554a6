import io
import json

import pytest
from transformers import AutoTokenizer

from hf_quant_cache import linears

from ..calibration.subjects import saved_model, some_texts
from ..serving.serve import needs_batching
from .running import error_of, output_of

TOY = ("bench", "random-toy", "--device", "cpu", "--rounds", 1)


@pytest.mark.parametrize(
    "command",
    [
        ("generate", "model", "w1 w2", "--max-new-tokens", 2),
        ("chat", "model", "--max-new-tokens", 2),
        ("evaluate", "model", "--texts", "texts.txt", "--config", "fp8"),
        ("bench", "model", "--prefill", 8, "--caches", "int8", "--rounds", 1),
    ],
    ids=lambda command: command[0],
)
def test_fp8_linears_run_only_when_asked_for(capsys, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    saved_model(tmp_path / "model")
    (tmp_path / "texts.txt").write_text("\n".join(some_texts(2, 12)), encoding="utf-8")
    ran, forward = set(), linears.FP8Linear.forward
    monkeypatch.setattr(linears.FP8Linear, "forward", lambda layer, x: ran.add(layer) or forward(layer, x))
    for flags, expected in [
        ((), []),
        (("--fp8-linears",), [False] * 14),
        (("--fp8-linears", "--fp8-scaling", "tensor", "--fp8-ignore", "mlp"), [True] * 8),
    ]:
        ran.clear()
        monkeypatch.setattr("sys.stdin", io.StringIO("w1 w2\n"))
        output_of(capsys, *command, "--device", "cpu", *flags)
        assert [layer.rounding == linears.SCALINGS["tensor"] for layer in ran] == expected


def test_an_fp8_checkpoint_runs_in_fp8_unless_that_is_turned_off(capsys, tmp_path, monkeypatch):
    plain, folder = saved_model(tmp_path / "model"), tmp_path / "fp8"
    linears.load_fp8(plain, ignore="mlp").save_pretrained(folder)
    AutoTokenizer.from_pretrained(plain).save_pretrained(folder)
    ran, forward = set(), linears.FP8Linear.forward
    monkeypatch.setattr(linears.FP8Linear, "forward", lambda layer, x: ran.add(layer) or forward(layer, x))
    command = "generate", folder, "w1 w2", "--max-new-tokens", 2, "--device", "cpu"
    for flags, expected in [((), 8), (("--fp8-linears",), 8), (("--no-fp8-linears",), 0)]:
        ran.clear()
        output_of(capsys, *command, *flags)
        assert len(ran) == expected
    assert "goes with neither" in error_of(capsys, *command, "--no-fp8-linears", "--fp8-ignore", "mlp")


def test_fp8_products_are_timed_side_by_side(capsys, tmp_path):
    output_of(capsys, *TOY, "--matmul", "16x32x48", "--json", tmp_path / "results.json")
    plain, *others = json.loads((tmp_path / "results.json").read_text())["matmul"]
    assert [row["product"] for row in others] == ["whole FP8 linear"]
    assert all(row["relative_speed"] == plain["ms"]["median"] / row["ms"]["median"] for row in others)


def test_page_sizes_are_timed_beside_contiguous_storage(capsys, tmp_path):
    output_of(capsys, *TOY, "--paged", "2x2x2x32x300", "--json", tmp_path / "results.json")
    contiguous, *paged = json.loads((tmp_path / "results.json").read_text())["paged"]
    assert [row["pages"] for row in paged] == ["16", "32", "64"]
    assert all(row["relative_time"] == pytest.approx(row["ms"]["median"] / contiguous["ms"]["median"]) for row in paged)


@needs_batching
def test_serving_is_timed_in_the_same_memory(capsys, tmp_path):
    options = ("--page-size", 128, "--caches", "int8", "--model-dtype", "bfloat16", "--json", tmp_path / "results.json")
    output_of(capsys, *TOY, "--serve", "3x380x4x2", *options)
    stock, ours, small = json.loads((tmp_path / "results.json").read_text())["serve"]
    assert [(row["tokens"], row["route"]) for row in (stock, ours, small)] == [
        (768, "sdpa"),
        (1024, "cpu"),
        (768, "cpu"),
    ]
    assert small["cache_bytes"] < ours["cache_bytes"] <= stock["cache_bytes"]
    assert ours["relative_speed"] == pytest.approx(ours["tokens_per_s"] / stock["tokens_per_s"])


def test_serving_needs_one_of_our_caches(capsys):
    assert "--serve needs one of" in error_of(capsys, *TOY, "--serve", "3x28x4x2", "--caches", "dynamic")
