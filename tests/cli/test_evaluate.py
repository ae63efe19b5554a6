import json
import os

import pytest
from transformers import AutoModelForCausalLM

from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache import evaluate

from ..calibration.subjects import saved_model, some_texts, tiny_tokenizer
from .running import error_of, output_of

TEXTS = some_texts(30, 12)
STATIC = Config("int8", [[0.01]] * 2, [[0.01]] * 2)
OPTIONS = ("--device", "cpu", "--texts", "texts.txt")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    (tmp_path / "earlier.png").write_text("an earlier plot")
    STATIC.save_pretrained("quantized", saved_model(tmp_path / "model"))


def expected(configs, model="model", **options):
    return evaluate(
        AutoModelForCausalLM.from_pretrained(model), tiny_tokenizer(), TEXTS, configs, progress=False, **options
    )


@pytest.mark.parametrize(("model", "own"), [("model", {}), ("quantized", {"checkpoint": STATIC})])
def test_the_default_configs(capsys, model, own):
    configs = own | {f"{dtype} dynamic": Config.dynamic(dtype) for dtype in ("int8", "fp8")}
    assert output_of(capsys, "evaluate", model, *OPTIONS) == f"{expected(configs, model)}\n"


def test_truncated_weights(capsys, tmp_path):
    os.truncate(tmp_path / "model" / "model.safetensors", 5000)
    assert "truncated" in error_of(capsys, "evaluate", "model", *OPTIONS)


def test_json_and_plot(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    options = (
        "--config quantized --config fp8_e5m2 --json --plot earlier.png --overwrite --max-length 8 --max-tokens 20"
    )
    output = output_of(capsys, "evaluate", "model", *OPTIONS, *options.split())
    report = expected(
        {"quantized": STATIC, "fp8_e5m2 dynamic": Config.dynamic("fp8_e5m2")}, max_length=8, max_tokens=20
    )
    assert json.loads(output) == json.loads(report.to_json())
    assert (tmp_path / "earlier.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--plot earlier.png", "already exists"),
        ("--plot plot.doc", "ends in"),
        ("--config model", "no KV cache scheme"),
    ],
)
def test_refusals_come_before_the_model_is_loaded(capsys, tmp_path, options, cause):
    assert cause in error_of(capsys, "evaluate", "model", *OPTIONS, *options.split())
    assert (tmp_path / "earlier.png").read_text() == "an earlier plot"
