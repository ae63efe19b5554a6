"""Gets all that one short visit to a GPU can tell, offline, and writes each result to a JSON file as it comes.

It checks the kernels, tunes them, and then times steps with the tilings that it found.

python scripts/gpu_suite.py results.json
python scripts/gpu_suite.py results.json --toy    # a rehearsal without a GPU, in Triton's interpreter
"""

import argparse
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
GRACE_SECONDS = 5  # For a part that is out of time to say what it found.
POLL_SECONDS = 0.5

CHECKS = "hf_quant_cache.bench.kernel_checks --json {json}"
# The long step on an H100 comes first: no emulator has its instructions.
KERNELS = """
    int8:prefill,decode,write,read,decode+mask,decode+compiled,decode+served,prefill+mask,decode+options,prefill+options
    int4:decode,prefill,write,read,decode+mask,decode+compiled,decode+chosen
    fp8 fp8:decode+mask fp8/static int8/static:decode linear:product
    int8/dynamic/512+64:decode,prefill,write,decode+chosen int4/dynamic/512+64:decode int8/dynamic/64:decode,prefill
    int4/dynamic/256:decode,prefill fp8_e5m2:decode int3:decode,prefill,write,read int2:decode,prefill,write,read
"""
PLANS = "hf_quant_cache.bench.launch_plans --json {json}"
BENCH = "hf_quant_cache bench --device cuda --json {json} --rounds 9"
TOY_BENCH = "hf_quant_cache bench random-toy --device cpu --json {json} --rounds 1"
EAGER = "--caches int8 int4 dynamic dynamic-no-cudnn transformers-fp8 quanto"
PYTEST = "pytest -v --tb=short --disable-warnings -p no:cacheprovider -p tests.failures_at_once"
GPU_TESTS = """
    tests/ops/test_triton_on_gpu.py tests/integration/test_compile.py tests/serving/test_generate_batch.py
    tests/linears/test_layers.py tests/linears/test_experts.py
"""
# Runs `python -m`, with the tilings in its first argument.
TUNED = (
    "import json, runpy, sys; from hf_quant_cache.bench.launch_plans import adopt; adopt(json.loads(sys.argv.pop(1))); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


class Part(NamedTuple):
    share: int  # Of the time that is left, among the parts that are left.
    command: str  # For `python -m`.
    toy_command: str


# The most telling first. Compiling takes most of the time, so the first two parts compile for the others, in parallel.
PARTS = {
    "kernels": Part(85, f"{CHECKS} {KERNELS}", f"{CHECKS} --toy fp8/static/32:decode+mask linear:product"),
    "plans": Part(110, f"{PLANS} int8 int4", f"{PLANS} --toy int4"),
    "layer": Part(60, f"{BENCH} --gpu --caches int8 fp8 int4", f"{TOY_BENCH} --gpu --caches fp8"),
    "eager": Part(
        45,
        f"{BENCH} random-llama-3.1-8b --decode 1x128 1x32768 8x4096 {EAGER}",
        f"{TOY_BENCH} --decode 1x70 {EAGER}",
    ),
    "masked": Part(
        30,
        f"{BENCH} random-llama-3.1-8b --decode 1x32768 8x4096 --padded {EAGER}",
        f"{TOY_BENCH} --decode 2x70 --padded --caches int8 dynamic dynamic-no-cudnn",
    ),
    "compiled": Part(
        90,
        f"{BENCH} random-llama-2b --decode 1x32768 --caches int8-compiled static-compiled int4-compiled dynamic",
        f"{TOY_BENCH} --decode 1x70 --caches int8-compiled static-compiled",
    ),
    "latent": Part(
        25,
        f"{BENCH} random-latent --decode 1x128 1x32768 --caches int8 int4 dynamic",
        f"{TOY_BENCH.replace('toy', 'latent')} --decode 1x70 --caches int8 dynamic",
    ),
    "linears": Part(
        25, f"{BENCH} --matmul 1x4096x14336 16x4096x14336 1024x4096x14336", f"{TOY_BENCH} --matmul 2x32x48"
    ),
    "tests": Part(
        90,
        f"{PYTEST} -n {min(os.cpu_count() or 1, 14)} -m gpu {GPU_TESTS}",
        f"{PYTEST} tests/ops/test_transfer.py -k 'triton and saturate'",
    ),
}


def run_part(part: Part, seconds: float, is_toy: bool, tilings: list) -> Iterator[dict]:
    """What it has found so far, again and again. None of its workers stays on the GPU."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    if is_toy:
        environment |= {"TRITON_INTERPRET": "1", "HF_QUANT_CACHE_BACKEND": "triton", "CUDA_VISIBLE_DEVICES": ""}
    start, measured, is_late = time.monotonic(), {}, False
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        results = Path(folder, "results.json")
        words = [word.format(json=results) for word in shlex.split(part.toy_command if is_toy else part.command)]
        prefix = ["-c", TUNED, json.dumps(tilings)] if tilings and words[0] == "hf_quant_cache" else ["-m"]
        streams = {"stdout": log, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(
            [sys.executable, *prefix, *words], cwd=ROOT, env=environment, process_group=0, **streams
        )
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(POLL_SECONDS)
                code, elapsed = process.returncode, time.monotonic() - start
                with suppress(OSError, ValueError):  # It may be about to write, or amid it.
                    measured = json.loads(results.read_text())
                outcome = "out of time" if is_late else "running" if code is None else "failed" if code else "passed"
                text = Path(log.name).read_text(errors="replace")
                yield (
                    {"outcome": outcome, "seconds": round(elapsed)} | measured | summary_of(text, words[0] == "pytest")
                )
                if code is not None or (is_late and elapsed > seconds):
                    return
                if not is_late and elapsed > seconds - GRACE_SECONDS:
                    is_late = True
                    process.send_signal(signal.SIGINT)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def summary_of(text: str, has_tests: bool) -> dict:
    lines = [line for line in text.splitlines() if not re.search(r"^(tests/\S+ *)?$|\b(PASSED|SKIPPED)\b", line)]
    tests = {
        "tests_passed": len(re.findall(r"\bPASSED\b", text)),
        "tests_failed": sorted(set(re.findall(r"\b(?:FAILED|ERROR) (tests/\S+)", text))),
    }
    return (tests if has_tests else {}) | {"output": lines[-2000:]}


def run_parts(parts: dict[str, Part], seconds: float, is_toy: bool, file: Path) -> bool:
    results, waiting, end = {}, dict(parts), time.monotonic() + seconds
    for name, part in parts.items():
        allowed = (end - time.monotonic()) * part.share / sum(each.share for each in waiting.values())
        for result in run_part(waiting.pop(name), allowed, is_toy, results.get("plans", {}).get("best")):
            results[name] = result
            with tempfile.NamedTemporaryFile(
                "w", dir=file.parent, delete=False
            ) as draft:  # A kill leaves a whole file.
                draft.write(json.dumps(results, indent=1) + "\n")
            shutil.copymode(file, draft.name)
            os.replace(draft.name, file)
        print(
            f"== {name}: {result['outcome']} after {result['seconds']} s", *result["output"][-20:], sep="\n", flush=True
        )
    return all(result["outcome"] == "passed" for result in results.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="a new file")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seconds", type=float, default=560, help="for all the parts (default: %(default)s)")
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
