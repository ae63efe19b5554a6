import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.slow
def test_the_suite_rehearses_in_the_interpreter(tmp_path):
    script, file = Path(__file__).parents[2] / "scripts/gpu_suite.py", tmp_path / "results.json"
    subprocess.run([sys.executable, script, file, "--toy"], check=True)
    results = json.loads(file.read_text())
    assert all(part["passed"] for part in results.values())
    assert results["kernel"]["kernel"][0]["gb_per_s"] > 0
    steps = [row for part in results.values() for row in part.get("decode", [])]
    assert {row["route"] for row in steps if row["cache"].startswith(("int8", "fp8"))} == {"triton, fused"}
