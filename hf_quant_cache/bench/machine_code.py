"""Compiles the Triton kernels for a GPU that need not be present, and prints what they became.

python -m hf_quant_cache.bench.machine_code sm_90

Triton 3.6 mixes up the targets of one process, so give each its own.
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from .. import ops
from ..formats import CODE_TYPES, E4M3_FNUZ, Scheme
from ..ops.overlay import with_overlay
from ..ops.store import empty_attention_output, empty_history
from ..ops.triton.attention_launch import attention_call
from ..ops.triton.launch import Call, Device, conversion_for
from ..ops.triton.scattering import scatter_call
from ..ops.triton.transfer import transfer_call

# Each with the multiprocessors of a typical card.
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 108),
    "sm_89": (GPUTarget("cuda", 89, 32), 128),
    "sm_90": (GPUTarget("cuda", 90, 32), 132),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 304),
}
STORED_TYPES = CODE_TYPES | {E4M3_FNUZ.name: E4M3_FNUZ}


@dataclass
class Figures:
    kernel: str
    registers: int
    spills: int  # Bytes of stack on NVIDIA, registers on AMD.
    shared_bytes: int
    wide_loads: int  # 128-bit loads from global memory: in attention's inner loop, or anywhere in the others.
    # In attention's inner loop on NVIDIA, per warp and 64 tokens as if four warps shared them.
    instructions: int | None = None
    slow_conversions: int | None = None  # I2F and F2F.


def calls(target: str, code: str, scales: str, width: int = 128, extras: bool = False) -> Iterator[tuple[str, Call]]:
    """The launches of one decode step at Llama-3.1-8B's shape. `extras` swaps the overlay for other options."""
    gpu, multiprocessors = TARGETS[target]
    device = Device(multiprocessors, conversion_for(gpu.arch if gpu.backend == "cuda" else None), gpu.warp_size)
    scheme = Scheme(STORED_TYPES[code], None if scales == "dynamic" else (1.0,))
    steps = 16 if extras else 1
    states = torch.zeros(1, 8, steps, width, dtype=torch.bfloat16)
    query = torch.zeros(1, 32, steps, width, dtype=torch.bfloat16)
    store = ops.allocate((scheme, scheme), states, states, 1, 16 if extras else 4096)
    store = store if extras else with_overlay(store)
    span = ops.Span(4096, 4096, 0, 4096)
    mask, softcap, sinks = None, 0.0, None
    if extras:
        span = span._replace(end=torch.tensor(4096), table=torch.zeros(1, 256, dtype=torch.int32))
        mask, softcap, sinks = torch.zeros(1, 1, steps, 4096), 50.0, torch.zeros(32)
    yield "append", transfer_call(device, store, span, states, states, (None, None))
    yield "scatter", scatter_call(device, store, torch.arange(steps), *[states[0].transpose(0, 1)] * 2)
    yield "dequantize", transfer_call(device, store, span, states, states, empty_history(store, span))
    output = empty_attention_output(store, query)
    yield "attend", attention_call(device, store, span, query, mask, 0.1, softcap, sinks, output)


def compile_call(call: Call, target: str) -> Any:
    """Specialise the arguments as a launch would, and compile."""
    signature, constants, attributes = {}, {}, {}
    for index, (parameter, argument) in enumerate(zip(call.kernel.params, call.arguments, strict=True)):
        is_specialised = not parameter.do_not_specialize
        if parameter.is_constexpr or argument is None or (is_specialised and type(argument) is int and argument == 1):
            signature[parameter.name], constants[parameter.name] = "constexpr", argument
            continue
        signature[parameter.name] = (
            (parameter.annotation_type or "i32") if type(argument) is int else mangle_type(argument)
        )
        is_aligned = torch.is_tensor(argument) or (type(argument) is int and argument % 16 == 0)
        if is_aligned and is_specialised and not parameter.do_not_specialize_on_alignment:
            attributes[index,] = [["tt.divisibility", 16]]
    source = ASTSource(call.kernel, signature, constexprs=constants, attrs=attributes)
    return triton.compile(source, target=TARGETS[target][0], options=call.options)


def measure(name: str, call: Call, target: str) -> Figures:
    compiled = compile_call(call, target)
    shared = compiled.metadata.shared
    if "amdgcn" in compiled.asm:
        text = compiled.asm["amdgcn"]
        registers, spills = (_number(rf"\.vgpr_{key}:\s+(\d+)", text) for key in ("count", "spill_count"))
        return Figures(name, registers, spills, shared, len(re.findall(r"(?:global|buffer)_load_dwordx4", text)))
    usage, sass = (_cuobjdump(flag, compiled.asm["cubin"]) for flag in ("-res-usage", "-sass"))
    is_attention = call.kernel.__name__ == "attention_kernel"
    opcodes = inner_loop(sass) if is_attention else Counter(opcode for _, opcode, _ in _instructions(sass))
    wide_loads = sum(count for opcode, count in opcodes.items() if opcode.startswith("LDG") and ".128" in opcode)
    figures = Figures(name, _number(r"REG:(\d+)", usage), _number(r"STACK:(\d+)", usage), shared, wide_loads)
    if is_attention:
        share = 64 / call.arguments[-1].block * call.options["num_warps"] / 4
        figures.instructions = round(opcodes.total() * share)
        figures.slow_conversions = sum(count for opcode, count in opcodes.items() if re.match(r"[IF]2F\b", opcode))
    return figures


def inner_loop(sass: str) -> Counter[str]:
    """The opcodes of the loop that holds the matrix instructions."""
    instructions = _instructions(sass)
    products = [address for address, opcode, _ in instructions if "MMA" in opcode and "HFMA" not in opcode]
    jumps = [(re.search(r"0x(\w+)", rest), at) for at, opcode, rest in instructions if opcode.startswith("BRA")]
    loops = [(int(target[1], 16), at) for target, at in jumps if target]
    start, stop = min((loop for loop in loops if loop[0] <= products[0] <= loop[1]), key=lambda loop: loop[1] - loop[0])
    return Counter(opcode for address, opcode, _ in instructions if start <= address <= stop)


def _instructions(sass: str) -> list[tuple[int, str, str]]:
    found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);", sass)
    return [(int(address, 16), opcode, operands) for address, opcode, operands in found]


def _cuobjdump(flag: str, cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--dtypes", nargs="+", choices=STORED_TYPES, default=list(CODE_TYPES))
    parser.add_argument("--scales", nargs="+", choices=["dynamic", "static"], default=["dynamic", "static"])
    parser.add_argument("--width", type=int, default=128, help="the head size")
    parser.add_argument("--extras", action="store_true", help="with pages, 16 steps, a mask, softcap and sinks")
    arguments = parser.parse_args()
    for code in arguments.dtypes:
        for scales in arguments.scales:
            for name, call in calls(arguments.target, code, scales, arguments.width, arguments.extras):
                print(json.dumps({"dtype": code, "scales": scales} | asdict(measure(name, call, arguments.target))))


if __name__ == "__main__":
    main()
