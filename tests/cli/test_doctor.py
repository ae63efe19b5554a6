import re

import torch

from hf_quant_cache.cli import doctor, main
from hf_quant_cache.linears import cpu as linear_kernels
from hf_quant_cache.ops import cpu

from .running import error_of, output_of


def test_it_prints_versions_the_backend_and_each_formats_speed(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "HEADS", 1)
    output = output_of(capsys, "doctor", "--device", "cpu")
    assert f"torch: {torch.__version__.split('+')[0]}" in output and "backend: cpu" in output
    speeds = re.findall(r"^(\w+) +(\w+) +ok +[\d.]+ GB/s$", output, re.MULTILINE)
    assert {("int8", "static"), ("fp8", "dynamic"), ("int4", "dynamic"), ("int2", "dynamic")} <= set(speeds)
    assert {name for name, _ in speeds} == {"int8", "fp8", "fp8_e5m2", "int4", "int3", "int2"}
    assert f"instruction set: {cpu._kernels.build_name()}, on OpenMP\n" in output
    assert re.search(f"FP8 linears +ok +{linear_kernels.instruction_set()}\n", output)
    assert output.splitlines()[-1].startswith("Verdict: all is well.")


def test_a_wrong_kernel_fails_its_format_and_the_command(capsys, monkeypatch):
    def read(store, *rest, right=cpu.read):
        return [side * (2 if store.layout.keys.code_type.bits == 3 else 1) for side in right(store, *rest)]

    monkeypatch.setattr(doctor, "HEADS", 1)
    monkeypatch.setattr(cpu, "read", read)
    monkeypatch.setattr(linear_kernels, "multiply", lambda rows, codes, *_: rows[:, : len(codes)])
    assert main(["doctor", "--device", "cpu", "--dtypes", "int3", "int2"]) == 1
    output, errors = capsys.readouterr()
    assert re.search(r"int3 +dynamic +FAILED .*reading differs.*\nint2 +dynamic +ok", output)
    assert "failed for int3 (dynamic), FP8 linears." in errors and "Verdict" not in output


def test_having_no_kernels_is_a_failure(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "HEADS", 1)
    monkeypatch.setenv("HF_QUANT_CACHE_BACKEND", "reference")
    assert "No kernels are in use" in error_of(capsys, "doctor", "--device", "cpu", "--dtypes", "int3")
