"""`plan` tells from a config what a cache will take."""

import json

import pytest
import torch

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache.cli import main

from ..cache.test_budget import IDS, fed
from ..families import tiny_model
from .running import error_of, output_of


def planned(capsys, model, folder, *flags):
    model.config.dtype = model.dtype
    model.config.save_pretrained(folder)
    return json.loads(output_of(capsys, "plan", folder, "--json", *flags))["formats"]


@pytest.mark.parametrize("family", ["Llama", "Mistral", "Gemma 4", "Qwen 3.5", "Falcon-H1", "DeepSeek V3", "LLaVA"])
def test_it_is_close_to_what_each_format_allocates(capsys, tmp_path, family):
    model = tiny_model(family, dtype=torch.bfloat16)
    formats = planned(capsys, model, tmp_path, "--tokens", 331, "--batch", 2)
    for name in ("int8", "fp8", "int3"):
        cache = fed(model, fed(model, CompressedTensorsCache(name), IDS[:, :329]), IDS[:, 329:331], 1)
        assert formats[name]["bytes"] == pytest.approx(cache.stats().allocated_bytes, rel=0.01)


def test_the_longest_context_is_the_one_that_a_budget_holds(capsys, tmp_path):
    formats = planned(capsys, model := tiny_model(head_dim=64), tmp_path, "--memory", "500KB")
    assert formats["float32"]["bytes_per_token"] == 2 * 2 * 2 * 64 * 4
    for name in ("int8", "int3"):
        cache = CompressedTensorsCache("int8", max_cache_memory="500KB", min_dtype=name)
        fed(model, cache, IDS[:1, : formats[name]["longest_context"]])
        with pytest.raises(ValueError, match="budget"):
            fed(model, cache, IDS[:1, :1])


def test_the_table(capsys, tmp_path):
    tiny_model("Mistral").config.save_pretrained(tmp_path)
    header, *rows = output_of(capsys, "plan", tmp_path, "--tokens", "128k", "--memory", "8GiB").splitlines()
    assert "1 x 131,072 tokens" in header and "8,192 MiB" in header
    assert sum(row.rstrip(" |").endswith("any") for row in rows) == 7  # A window never fills it.


@pytest.mark.parametrize("flags", [("--tokens", "0"), ("--tokens", "many"), ("--tokens", "999m"), ("--memory", "big")])
def test_bad_input_is_named(capsys, tmp_path, flags):
    with pytest.raises(SystemExit):
        main(["plan", str(tmp_path), *flags])
    assert repr(flags[1]) in capsys.readouterr().err
    assert "config.json" in error_of(capsys, "plan", tmp_path)
