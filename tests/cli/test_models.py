"""What the commands make of a model's config, and of a prompt."""

import json

import pytest
from transformers import AutoConfig

from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache.cli import main
from hf_quant_cache.layer_specs import context_length
from hf_quant_cache.named_formats import cache_settings

from ..calibration.subjects import saved_model, some_texts
from .running import error_of, output_of

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}
PLAIN = {"rope_type": "default", "rope_theta": 1e4}


def model_with(folder, **changes):
    config = saved_model(folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    ("family", "positions", "rope", "expected"),
    [
        ("llama", 32, PLAIN, 32),
        ("llama", 32, YARN, 128),
        ("llama", 128, YARN, 128),
        ("llama", 32, LINEAR, 64),
        ("llama", 32, LINEAR | {"rope_type": "dynamic"}, 64),
        ("llama", 64, YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}, 64),
        ("gemma3_text", 32, {"full_attention": LINEAR, "sliding_attention": PLAIN}, 32),
        ("gemma3_text", 32, {"full_attention": YARN, "sliding_attention": PLAIN}, 128),
    ],
)
def test_the_context_has_what_rope_scaling_adds(family, positions, rope, expected):
    config = AutoConfig.for_model(family, max_position_embeddings=positions, rope_parameters=dict(rope))
    assert context_length(config) == expected


def test_the_commands_use_that_context(tmp_path, capsys):
    model = model_with(tmp_path / "model", max_position_embeddings=32, rope_parameters=YARN)
    fitting, too_long = some_texts(100, 130)
    output_of(capsys, "generate", model, fitting, "--max-new-tokens", 1, "--device", "cpu")
    assert "the model takes 128" in error_of(capsys, "generate", model, too_long)
    (texts := tmp_path / "texts.txt").write_text(fitting)
    assert "\n99 tokens predicted" in output_of(capsys, "evaluate", model, "--texts", texts, "--config", "fp8")


@pytest.mark.parametrize(
    "command",
    [
        "generate MODEL w1",
        "calibrate MODEL --output out",
        "evaluate MODEL --texts texts.txt",
    ],
)
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_attention_heads": 0}, "config.json"),
        ({"sliding_window": "4"}, "sliding_window"),
        ({"rope_parameters": YARN | {"factor": "4"}}, "`factor`"),
        ({"hidden_act": "silly"}, "silly"),
        ({"intermediate_size": 32}, "config.json"),
    ],
)
def test_a_mistake_in_the_config_ends_in_one_line(tmp_path, monkeypatch, capsys, command, changes, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts.txt").write_text("w1 w2")
    model_with(tmp_path / "MODEL", **changes)
    assert main(command.split()) == 1
    errors = capsys.readouterr().err
    assert "Traceback" not in errors and cause in errors.splitlines()[-1]


def test_a_prompt_that_cannot_be_encoded_ends_in_one_line(tmp_path, capsys):
    assert "not UTF-8 text, at character 4" in error_of(capsys, "generate", saved_model(tmp_path), "caf\udce9")
    (tmp_path / "chat_template.jinja").write_text("{{ raise_exception('No users') }}")
    assert "No users" in error_of(capsys, "generate", tmp_path, "w1")


def test_a_formats_name_goes_where_a_saved_config_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cache_settings(None, "int8/int4") == Config.dynamic("int8", value_dtype="int4")
    (saved := Config.dynamic("int4", layer_dtypes={0: "int8"})).save_pretrained("int4")
    assert cache_settings(None, "int4") == saved
