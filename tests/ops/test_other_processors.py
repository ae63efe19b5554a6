"""The answers of the builds that this processor may lack: Arm's from an emulator, and AVX-512's from software.

Debian has the tools in gcc-aarch64-linux-gnu, qemu-user and libsimde-dev.
"""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from hf_quant_cache import ops
from hf_quant_cache.ops import cpu

from ..conftest import Backend
from .cases import Case, assert_rows_close, exact_attention, has_coarse_weights
from .test_attend import causal_mask, make_query
from .test_latent_and_chosen import as_keys_and_values, latent_query

pytestmark = pytest.mark.slow

KERNELS, TESTS = Path(cpu.__file__).parent, Path(__file__).parent
BUILD = cpu._kernels.build_name()
ARM_COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
BUILD_OF_PROCESSOR = {"cortex-a72": "portable", "neoverse-n1": "dotprod"}
LATENT = Case(padding=3, heads=1, key_width=256, value_width=32)
CASES = [  # With the query heads for each KV head, the query length, and any other kind of attention.
    (Case("int8", "balanced", padding=3, key_width=128, value_width=20), 4, 1),
    (Case("int4", padding=0, tokens=1100, heads=1, value_code="int5"), 3, 1),
    (Case("int5", padding=0, key_width=96, value_code="int3"), 2, 19),
    (Case("int3", padding=0, tokens=1100, heads=1, key_width=80, value_code="int2"), 1, 2),
    (Case("int1", padding=0, tokens=1100, heads=1, value_width=96), 4, 1),
    (Case("int2", key_width=32, value_code="int4", page_tokens=256), 1, 1),
    (Case("fp8", value_code="fp8_e5m2", page_tokens=16), 4, 3),
    (Case("fp8_e5m2", "static", value_code="fp8"), 3, 1),
    (Case("int4", "asymmetric", value_code="int8"), 2, 1),
    (Case("fp8", tokens=1100, heads=1), 6, 1),
    (LATENT, 5, 2, "latent"),
    (replace(LATENT, code="int3", value_code="int4", tokens=1100, key_width=64), 6, 1, "latent"),
    (replace(LATENT, code="int4"), 5, 2, "latent", "chosen"),
    (Case("fp8", "static"), 2, 1, "chosen"),
    (Case("int8", padding=0, key_width=80, value_width=16), 2, 1),
]


def compile_program(folder, *command):
    program = folder / "run_kernels"
    flags = ["-static", "-ffp-contract=off", "-Wno-psabi", f"-I{KERNELS}", "-lm", "-pthread", "-o", program]
    subprocess.run([*command, TESTS / "run_kernels.c", *flags], check=True)
    return program


@pytest.mark.skipif(not all(map(shutil.which, (ARM_COMPILER, EMULATOR))), reason="needs Arm's compiler and qemu")
def test_arm_agrees_with_this_processor_and_with_float64_attention(tmp_path):
    program = compile_program(tmp_path, ARM_COMPILER, "-O1", *KERNELS.glob("build*.c"))
    for processor, build in BUILD_OF_PROCESSOR.items():
        assert set(builds_that_answer([EMULATOR, "-cpu", processor, program])) == {build}


@pytest.mark.skipif(
    BUILD != "avx512" and (BUILD != "avx2" or not Path("/usr/include/simde").exists()),
    reason="needs AVX-512, or AVX2 and SIMDe",
)
def test_avx512_agrees_too_and_leaves_heads_of_half_a_strip_to_avx2(tmp_path):
    sources = set(KERNELS.glob("build*.c"))
    if BUILD != "avx512":
        sources ^= {KERNELS / "build_avx512.c", TESTS / "avx512_in_software.c"}
    program = compile_program(
        tmp_path, "gcc", "-mavx2", "-mfma", "-mf16c", "-D__builtin_cpu_supports(name)=1", *sources
    )
    assert list(builds_that_answer([program])) == ["avx512"] * (len(CASES) - 1) + ["avx2"]


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_a_compiler_without_openmp_gets_threads_too(tmp_path):
    program = tmp_path / "parallel_loops"
    subprocess.run(["gcc", "-pthread", f"-I{KERNELS}", TESTS / "parallel_loops.c", "-o", program], check=True)
    subprocess.run([program], check=True)


def builds_that_answer(command):
    """Checks each case, and yields the name of the build that ran it."""
    backend = Backend("cpu")
    for case, group, steps, *kinds in CASES:
        is_latent, count = "latent" in kinds, 70 * ("chosen" in kinds)
        case = replace(case, batch=1, dtype=torch.bfloat16)
        states, own = case.states(), replace(case, tokens=steps, seed=1).states()
        query = (latent_query if is_latent else make_query)(case, group, steps).float()
        empty, chosen = (
            case.empty(backend, states)[0],
            torch.rand(1, case.heads, steps, case.tokens).argsort()[..., :count],
        )
        store, context, stored = case.filled(backend, states)
        constants = torch.empty(case.heads, 0) if store.constants is None else store.constants
        keys, values, *sizes = cpu._describe(store.layout)
        numbers = [*sum(keys + values, ()), *sizes, len(store.pages), context.block_table.shape[1], constants.shape[1]]
        numbers += [case.tokens, query.shape[1], steps, query.shape[3] ** -0.5, is_latent, count]
        marks = [context.exact.marks] if context.exact else []
        given = [empty.pages, context.block_table, constants, *marks, states[0], own[0], states[1], own[1], query]
        history = stored if count else [torch.cat([old, new.double()], 2) for old, new in zip(stored, own, strict=True)]
        seen = causal_mask(steps, history[0].shape[2], 10**6)
        if count:
            given.append(chosen.int())
            seen = seen & (chosen[..., None] == torch.arange(case.tokens)).any(3).repeat_interleave(group, 1)
        expected = exact_attention(query, *(as_keys_and_values(*history) if is_latent else history), seen)
        memory = as_bytes(store.pages, *ops.read(store, context))

        arguments = [str(float(number)) for number in numbers]
        result = subprocess.run([*command, *arguments], input=as_bytes(*given), capture_output=True, check=True)
        is_same = result.stdout.startswith(memory)
        assert is_same, case
        output = torch.frombuffer(bytearray(result.stdout[len(memory) :]), dtype=torch.float32)
        assert_rows_close(output.view(expected.shape), expected, backend, has_coarse_weights(store, context))
        yield result.stderr.decode()


def as_bytes(*tensors):
    return b"".join(tensor.flatten().view(torch.uint8).numpy().tobytes() for tensor in tensors if tensor.numel())
