import json
import os
import runpy
import shlex
import subprocess
import sys
from importlib import import_module
from itertools import chain
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig

from hf_quant_cache import integration
from hf_quant_cache.bench.contenders import contender_named, is_installed
from hf_quant_cache.bench.gpu_steps import summary
from hf_quant_cache.bench.host_time import LAYERS
from hf_quant_cache.bench.isolation import faults_of
from hf_quant_cache.bench.variants import operations, parse_case
from hf_quant_cache_flags import parse

pytest.importorskip("triton")
SCRIPT = Path(__file__).parents[2] / "scripts/gpu_suite.py"


@pytest.mark.slow
@pytest.mark.offline_compile
def test_the_suite_rehearses_in_the_interpreter(tmp_path, monkeypatch):
    from hf_quant_cache.ops.triton.plans import Tiling

    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "startup"), prepend=os.pathsep)
    options = "--toy", "--seconds", "3000", "--parts", "kernels", "plans", "layer", "masked"
    subprocess.run([sys.executable, SCRIPT, file := tmp_path / "results.json", *options], check=True)
    results = json.loads(file.read_text())
    assert [row["fault"] for row in results["kernels"]["checks"]] == [None] * 2
    assert results["layer"]["gpu_summary"][0]["long_step_over_sdpa"] > 0
    assert {row["cache"]: row["launches"] for row in results["layer"]["host"]} == {
        "dynamic": 3,
        "fp8": 1,
        "fp8-fixed": 1 + 2 / LAYERS,  # The whole step has two more, which set its lengths.
    }
    assert [row.get("fault") for row in results["plans"]["plans"]] == [None] * 6
    assert len(results["plans"]["entries"]) == 2
    for key, tiling in eval("{\n" + "\n".join(results["plans"]["entries"]) + "\n}", {"Tiling": Tiling}).items():
        assert key[1] == "int4" and isinstance(tiling, Tiling)
    assert [results["masked"]["decode"][0][name] for name in ("route", "padding")] == ["triton, fused", 1]


def test_the_commands_for_a_gpu_are_valid():
    suite = runpy.run_path(SCRIPT)
    for part in suite["PARTS"].values():
        module, *words = shlex.split(part.command)
        if module == "hf_quant_cache":
            parse(words, cache=contender_named)
        assert all((SCRIPT.parents[1] / word).is_file() for word in words if word.startswith("tests/"))
    for layer, name in chain(*map(parse_case, suite["KERNELS"].split())):
        assert layer == "linear" or name in operations(layer, torch.device("cpu"), is_toy=True)


def test_our_caches_are_timed_without_compressed_tensors_and_never_left_out(monkeypatch):
    with monkeypatch.context() as patch:
        for name in [name for name in sys.modules if name.startswith("compressed_tensors.")]:
            patch.delitem(sys.modules, name)
        patch.setitem(sys.modules, "compressed_tensors", None)
        patch.setattr(integration.patch, "active", [])
        integration.install()
        assert is_installed("int8", LlamaConfig())
    monkeypatch.setattr("hf_quant_cache.bench.contenders.CompressedTensorsCache", lambda *_: import_module("missing"))
    with pytest.raises(ImportError):
        is_installed("int8", LlamaConfig())


def test_a_check_that_fails_or_crashes_stops_no_other():
    jobs = [("import os; os._exit(1)",), ("1 / 0",), ("pass",)]
    faults = dict(faults_of(exec, jobs))
    assert [faults[job] for job in jobs] == ["its process crashed", "ZeroDivisionError: division by zero", None]


def test_a_part_that_fails_or_hangs_stops_no_other(tmp_path):
    suite = runpy.run_path(SCRIPT)
    (tmp_path / "in.json").write_text('{"figure": 3}')
    commands = {
        "hangs": (0, "timeit 'import time; time.sleep(600)'"),
        "fails": (1, "json.tool missing.json"),
        "works": (1, f"json.tool {tmp_path / 'in.json'} {{json}}"),
    }
    parts = {name: suite["Part"](share, command, "") for name, (share, command) in commands.items()}
    (tmp_path / "results.json").touch()
    assert not suite["run_parts"](parts, 300, False, tmp_path / "results.json")
    results = json.loads((tmp_path / "results.json").read_text())
    assert [part["outcome"] for part in results.values()] == ["out of time", "failed", "passed"]
    assert "missing.json" in results["fails"]["output"][-1] and results["works"]["figure"] == 3


def test_the_summary_takes_a_slope_and_the_last_crossing():
    def row(context, ours, sdpa, step=1):
        return {"context": context, "step": step, "cache": "int8", "ms": {"median": ours}, "relative_time": ours / sdpa}

    rows = [row(256, 4, 5), row(512, 7, 6), row(1024, 8, 10), row(2048, 11, 20), row(2048, 30, 25, step=512)]
    figures, missing = ([*each.values()][1:] for each in summary(["int8", "int4"], rows))
    assert figures == [0.3, 1024, 1.2]
    assert missing == ["needs a GPU"] * 3
    assert next(summary(["int8"], rows[:2] + rows[-1:]))["break_even_context"] == "over 512"
