import os
import re

import pytest

from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config

from ..calibration.subjects import saved_model
from .running import error_of, output_of

OPTIONS = ("--device", "cpu", "--max-new-tokens", 12)


@pytest.fixture
def model(tmp_path):
    return saved_model(tmp_path / "model")


@pytest.mark.hub
def test_a_real_model_answers_on_the_fused_kernel(capsys):
    output = output_of(capsys, "generate", "HuggingFaceTB/SmolLM2-135M-Instruct", "Capital of France?", *OPTIONS)
    answer, summary = output.split("\ncache:")
    assert "Paris" in answer
    assert "tokens per second" in summary and summary.endswith("kernel: cpu, fused\n")
    assert re.match(r" +\d\d tokens in 1\.3 MiB of dynamic int8, against \d\.\d MiB in float32\n", summary)


def test_the_format_is_the_checkpoints_unless_another_is_named(capsys, model, tmp_path):
    Config("fp8", [[0.01]] * 2, [[0.01]] * 2).save_pretrained(tmp_path / "quantized", model)
    assert "of dynamic int8" in output_of(capsys, "generate", model, "w1 w2", *OPTIONS)
    assert "of static fp8" in output_of(capsys, "generate", tmp_path / "quantized", "w1 w2", *OPTIONS)
    assert "of dynamic int8" in output_of(capsys, "generate", tmp_path / "quantized", "w1", "--dtype", "int8", *OPTIONS)


def test_bad_input_ends_in_one_line(capsys, model):
    assert "empty" in error_of(capsys, "generate", model, " ")
    os.truncate(os.path.join(model, "model.safetensors"), 5000)
    assert "truncated" in error_of(capsys, "generate", model, "w1")
