"""Gets all that one short visit to a GPU can tell, offline, and writes it as JSON after each part.

python scripts/gpu_suite.py results.json
python scripts/gpu_suite.py results.json --toy    # a rehearsal without a GPU, in Triton's interpreter
"""

import argparse
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
GRACE_SECONDS = 5  # For a part that is out of time to say what it found.

PYTEST = "pytest -v -rfE --tb=short --disable-warnings --continue-on-collection-errors -p no:cacheprovider"
ON_ALL_CORES = f"{PYTEST} -n {min(os.cpu_count() or 1, 14)}"
FIRST_TESTS = "tests/ops/test_triton_on_gpu.py"
BENCH = "hf_quant_cache bench random-llama-3.1-8b --device cuda --json {json} --rounds 9"
TOY_BENCH = "hf_quant_cache bench random-toy --device cpu --json {json} --rounds 1"


class Part(NamedTuple):
    share: int  # Of the time that is left, among the parts that are left.
    command: str  # For `python -m`.
    toy_command: str


# The most telling first. Compiling takes most of the time, so the first part compiles for the second, in parallel.
PARTS = {
    "first_tests": Part(
        100, f"{ON_ALL_CORES} {FIRST_TESTS}", f"{PYTEST} tests/ops/test_transfer.py -k 'triton and saturate'"
    ),
    "table": Part(90, f"{BENCH} --gpu --caches int8 fp8 int4", f"{TOY_BENCH} --gpu --caches fp8"),
    "plans": Part(
        120,
        "hf_quant_cache.bench.launch_plans int8 int4 fp8 --json {json}",
        "hf_quant_cache.bench.launch_plans int4 --json {json} --toy",
    ),
    "model": Part(
        50,
        f"{BENCH} --decode 1x128 1x32768 8x8192 --caches int8 int4 dynamic",
        f"{TOY_BENCH} --decode 1x70 --caches int8 dynamic",
    ),
    "other_tests": Part(
        100,
        f"{ON_ALL_CORES} tests --ignore {FIRST_TESTS} -k 'triton or gpu' -m 'not hub and not offline_compile'",
        f"{PYTEST} {FIRST_TESTS}",
    ),
}


def run_part(part: Part, seconds: float, is_toy: bool) -> dict:
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    if is_toy:
        environment |= {"TRITON_INTERPRET": "1", "HF_QUANT_CACHE_BACKEND": "triton", "CUDA_VISIBLE_DEVICES": ""}
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        results, log = Path(folder, "results.json"), Path(folder, "log")
        words = [word.format(json=results) for word in shlex.split(part.toy_command if is_toy else part.command)]
        with log.open("w") as output:
            streams = {"stdout": output, "stderr": subprocess.STDOUT}
            process = subprocess.Popen(
                [sys.executable, "-m", *words], cwd=ROOT, env=environment, process_group=0, **streams
            )
            outcome = finish(process, seconds)
        text, measured = log.read_text(errors="replace"), {}
        with suppress(OSError, ValueError):  # It may have been stopped before or while writing.
            measured = json.loads(results.read_text())
    if words[0] == "pytest":
        measured = {"tests_passed": len(re.findall(r"\bPASSED\b", text))}
        measured["tests_failed"] = sorted(set(re.findall(r"\b(?:FAILED|ERROR) (tests/\S+)", text)))
    lines = [line for line in text.splitlines() if not re.search(r"^(tests/\S+ *)?$|\b(PASSED|SKIPPED)\b", line)]
    return {"outcome": outcome, "seconds": round(time.monotonic() - start)} | measured | {"output": lines[-2000:]}


def finish(process: subprocess.Popen, seconds: float) -> str:
    """Wait for it, and leave none of its workers on the GPU."""
    try:
        return "failed" if process.wait(max(seconds - GRACE_SECONDS, 0)) else "passed"
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return "out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_parts(parts: dict[str, Part], seconds: float, is_toy: bool, file: Path) -> bool:
    results, waiting, end = {}, dict(parts), time.monotonic() + seconds
    for name, part in parts.items():
        allowed = (end - time.monotonic()) * part.share / sum(each.share for each in waiting.values())
        results[name] = result = run_part(waiting.pop(name), allowed, is_toy)
        file.write_text(json.dumps(results, indent=1) + "\n")
        print(
            f"== {name}: {result['outcome']} after {result['seconds']} s", *result["output"][-20:], sep="\n", flush=True
        )
    return all(result["outcome"] == "passed" for result in results.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="a new file")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seconds", type=float, default=470, help="for all the parts (default: %(default)s)")
    parser.add_argument("--toy", action="store_true")
    arguments = parser.parse_args()
    try:
        arguments.output.touch(exist_ok=False)
    except OSError as error:
        parser.error(f"cannot create {arguments.output}: {error.strerror}")
    parts = {name: PARTS[name] for name in arguments.parts}
    return 0 if run_parts(parts, arguments.seconds, arguments.toy, arguments.output) else 1


if __name__ == "__main__":
    sys.exit(main())
