import json
import re
import shlex
import sys

import pytest
from transformers import AutoModelForCausalLM

from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache import calibrate, cli
from hf_quant_cache.cli import main

from ..calibration.subjects import saved_model, some_texts, tiny_model, tiny_tokenizer
from .running import error_of, output_of

TEXTS = some_texts(30, 12)


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "train.jsonl").write_text("\n".join(json.dumps({"body": text}) for text in TEXTS))
    return "calibrate", saved_model(tmp_path / "model"), "--device", "cpu", "--output", "out"


def expected(texts, **options):
    return calibrate(AutoModelForCausalLM.from_pretrained("model"), tiny_tokenizer(), texts, progress=False, **options)


def test_by_default_it_samples_text_and_writes_a_checkpoint_for_vllm(command, capsys):
    assert "to out" in output_of(capsys, *command, "--max-tokens", 64, "--max-length", 16)
    assert Config.from_pretrained("out") == expected(None, max_tokens=64, max_length=16)
    facts = json.loads(output_of(capsys, "inspect", "out", "--json"))
    assert facts["producer"] == "hf-quant-cache"
    assert facts["vllm"]["accepted"] and "Hopper" in facts["vllm"]["caveat"]


@pytest.mark.parametrize(
    ("options", "is_told"),
    [("", True), ("--strategy tensor", False), ("--dtype int8", False), ("--scales-only", False)],
)
def test_it_names_the_flag_for_other_gpus_where_that_would_help(command, capsys, options, is_told):
    assert main([*map(str, command), "--max-tokens", "4", *options.split()]) == 0
    assert ("--strategy tensor" in capsys.readouterr().err) == is_told


@pytest.mark.parametrize("options", [["--scales-only"], []])
def test_it_ends_with_its_kl_beside_the_uncalibrated_one_and_a_command_that_works(command, capsys, tmp_path, options):
    (tmp_path / "long.txt").write_text("\n".join(some_texts(150, 150)))
    *_, figures, following = output_of(capsys, *command, "--texts", "long.txt", *options).splitlines()
    kl = {name: float(figure) for name, figure in re.findall(r"(\w+ \w+) (\d\.\d\de-\d\d)", figures)}
    assert 0 < kl["uncalibrated int8"] < min(kl["uncalibrated fp8"], kl["calibrated fp8"])
    arguments = shlex.split(following.removeprefix("Next: hf-quant-cache"))
    assert "of static fp8" in output_of(capsys, *arguments, "--max-new-tokens", 2)


def test_every_option_reaches_the_function(command, capsys, tmp_path):
    options = "--dtype int8 --strategy tensor --zero-points --method minmax --scales-only --join --column body"
    output_of(capsys, *command, *options.split(), "--texts", "data/train.jsonl")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["kv_cache_config.json"]
    assert Config.from_pretrained("out") == expected(
        ["\n".join(TEXTS)], dtype="int8", strategy="tensor", symmetric=False, method="minmax"
    )


def test_a_data_set(command, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("datasets").config, "HF_DATASETS_CACHE", tmp_path / "cache")
    output_of(capsys, *command, "--dataset", "data", "--column", "body")
    assert Config.from_pretrained("out") == expected(TEXTS)
    assert "test" in error_of(capsys, *command, "--overwrite", "--dataset", "data", "--split", "test")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--texts data/train.jsonl", "line 1 has no column"),
        ("--texts missing.txt", "missing.txt"),
        ("--dataset data", "pip install 'hf-quant-cache[datasets]'"),
        ("--dtype fp8_e5m2", "scales alone"),
        ("--output data", "already exists"),
        ("--output model --overwrite", "holds the source"),
        ("--output data/train.jsonl/out", "not a folder"),
    ],
)
def test_refusals_come_before_the_model_is_loaded(command, capsys, tmp_path, monkeypatch, options, cause):
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert cause in error_of(capsys, *command, *options.split())
    assert not (tmp_path / "out").exists()


def test_scales_do_not_go_beside_another_model(command, capsys):
    other = tiny_model()
    other.lm_head.weight.data *= 2
    other.save_pretrained("out")
    options = "--scales-only", "--max-tokens", 4
    assert main([*map(str, command + options)]) == 1
    assert "holds another model" in capsys.readouterr().err
    output_of(capsys, *command, *options, "--output", "model")


def test_weights_that_change_during_calibration_do_not_get_the_scales(command, capsys, monkeypatch):
    monkeypatch.setattr(cli.calibrate, "calibrate", lambda *_, **__: saved_model("model") and expected(TEXTS))
    assert main([*map(str, command)]) == 1
    assert "changed while" in capsys.readouterr().err
