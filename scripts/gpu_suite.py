"""Runs the GPU tests and the GPU benchmark, offline, and writes one JSON file.

python scripts/gpu_suite.py results.json
python scripts/gpu_suite.py results.json --toy    # a rehearsal without a GPU, in Triton's interpreter
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]

# The part: its arguments to pytest or to `hf-quant-cache bench`, at full size and at toy size.
PARTS = {
    "tests": (
        f"-n {min(os.cpu_count() or 1, 14)} --dist worksteal -k 'triton or gpu' -m 'not hub and not offline_compile'",
        "-k 'triton and saturate'",
    ),
    "kernel": (
        "--kernel 1x8x4x128x512 1x8x4x128x1024 1x8x4x128x2048 1x8x4x128x4096 1x8x4x128x32768 "
        "8x8x4x128x4096 8x8x4x128x32768",
        "--kernel 1x1x2x32x40",
    ),
    "eager": (
        "--prefill 8192 --decode 1x128 1x32768 8x4096 --caches int8 int4 fp8 dynamic static --rounds 9",
        "--prefill 20 --decode 1x20 --caches int8 fp8 dynamic static",
    ),
    "long": (
        "--decode 8x32768 --caches int8 dynamic --rounds 9",
        "--decode 2x20 --caches int8 dynamic",
    ),
    "compiled": (
        "--decode 8x32768 --in-pairs --caches int8-compiled dynamic static-compiled --rounds 9",
        "--decode 2x20 --in-pairs --caches int8-compiled dynamic static-compiled",
    ),
}


def run_part(name: str, is_toy: bool) -> dict:
    arguments = shlex.split(PARTS[name][is_toy])
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    if is_toy:
        environment |= {"TRITON_INTERPRET": "1", "HF_QUANT_CACHE_BACKEND": "triton"}
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "results.json"
        if name == "tests":
            command = ["pytest", "-q", "--tb=short", "--disable-warnings", "tests", *arguments]
        else:
            model = ["random-toy", "--device", "cpu"] if is_toy else ["random-llama-3.1-8b", "--device", "cuda"]
            command = ["hf_quant_cache", "bench", *model, *arguments, "--json", str(results)]
            command += ["--rounds", "1"] if is_toy else []
        start = time.monotonic()
        status = subprocess.run([sys.executable, "-m", *command], cwd=ROOT, env=environment).returncode
        measured = json.loads(results.read_text()) if results.exists() else {}
    return {"passed": status == 0, "seconds": round(time.monotonic() - start)} | measured


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--toy", action="store_true")
    arguments = parser.parse_args()
    results = {}
    for name in arguments.parts:
        results[name] = run_part(name, arguments.toy)
        arguments.output.write_text(json.dumps(results, indent=1) + "\n")
    return 0 if all(part["passed"] for part in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
