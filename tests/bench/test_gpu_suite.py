import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from hf_quant_cache.bench.gpu_steps import summary
from hf_quant_cache.bench.host_time import LAYERS

pytest.importorskip("triton")
SCRIPT = Path(__file__).parents[2] / "scripts/gpu_suite.py"


@pytest.mark.slow
@pytest.mark.offline_compile
def test_the_suite_rehearses_in_the_interpreter(tmp_path, monkeypatch):
    from hf_quant_cache.ops.triton.plans import Tiling

    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "startup"), prepend=os.pathsep)
    subprocess.run(
        [sys.executable, SCRIPT, file := tmp_path / "results.json", "--toy", "--seconds", "3000"], check=True
    )
    results = json.loads(file.read_text())
    assert results["first_tests"]["tests_passed"] > 0
    assert results["table"]["gpu_summary"][0]["long_step_over_sdpa"] > 0
    assert {row["cache"]: row["launches"] for row in results["table"]["host"]} == {
        "dynamic": 3,
        "fp8": 1,
        "fp8-fixed": 1 + 2 / LAYERS,  # The whole step has two more, which set its lengths.
    }
    assert [row.get("fault") for row in results["plans"]["plans"]] == [None] * 6
    assert len(results["plans"]["entries"]) == 2
    for key, tiling in eval("{\n" + "\n".join(results["plans"]["entries"]) + "\n}", {"Tiling": Tiling}).items():
        assert key[1] == "int4" and isinstance(tiling, Tiling)
    assert results["model"]["decode"][0]["route"] == "triton, fused"


def test_a_part_that_fails_or_hangs_stops_no_other(tmp_path):
    suite = runpy.run_path(SCRIPT)
    (tmp_path / "in.json").write_text('{"figure": 3}')
    commands = {
        "hangs": (0, "timeit 'import time; time.sleep(600)'"),
        "fails": (1, "json.tool missing.json"),
        "works": (1, f"json.tool {tmp_path / 'in.json'} {{json}}"),
    }
    parts = {name: suite["Part"](share, command, "") for name, (share, command) in commands.items()}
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
