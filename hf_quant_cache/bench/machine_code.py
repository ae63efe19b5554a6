"""Compiles the Triton kernels for a GPU that need not be present, and prints what they became.

python -m hf_quant_cache.bench.machine_code sm_90 int8 int4:decode,prefill fp8/static/256

Triton 3.6 mixes up the targets of one process, so give each its own.
"""

import argparse
import json
import re
from collections import Counter
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path

import torch
from triton.runtime.cache import get_cache_manager

from .absent_gpu import TARGETS, Launch, absent_gpu, cuobjdump
from .variants import CASE_FORM, operations, parse_case


@dataclass
class Figures:
    kernel: str
    grid: tuple[int, ...]
    warps: int
    registers: int
    spills: int  # Bytes of stack on NVIDIA, registers on AMD.
    shared_bytes: int
    wide_loads: int  # 128-bit loads from global memory: in attention's inner loop, or anywhere in the others.
    # In attention's inner loop on NVIDIA, per warp and 64 tokens as if four warps shared them.
    instructions: int | None = None
    slow_conversions: int | None = None  # I2F and F2F.
    buffers: int | None = None  # How many blocks of codes can be on their way from memory.


def measure(launch: Launch) -> Figures:
    binary, grid, metadata, tiling = launch.binary, launch.grid, launch.metadata, launch.arguments[-1]
    figures = Figures(metadata.name, grid, metadata.num_warps, binary.registers, binary.spills, metadata.shared, 0)
    if metadata.target.backend == "hip":
        figures.wide_loads = len(re.findall(r"(?:global|buffer)_load_dwordx4", binary.text))
        return figures
    sass = cuobjdump("-sass", binary.code)
    has_products = any(_is_product(opcode) for _, opcode, _ in _instructions(sass))  # Attention, from sm_80 on.
    opcodes = inner_loop(sass) if has_products else Counter(opcode for _, opcode, _ in _instructions(sass))
    figures.wide_loads = sum(count for opcode, count in opcodes.items() if re.match(r"LDG.*\.128", opcode))
    if has_products:
        figures.instructions = round(opcodes.total() * 64 / tiling.block * metadata.num_warps / 4)
        figures.slow_conversions = sum(count for opcode, count in opcodes.items() if re.match(r"[IF]2F\b", opcode))
        code = Path(get_cache_manager(metadata.hash).get_file(f"{metadata.name}.ttgir")).read_text()
        depths = re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\w+xi8", code)
        figures.buffers = min(map(int, depths), default=0)
    return figures


def inner_loop(sass: str) -> Counter[str]:
    """The opcodes of the loop that holds the matrix instructions."""
    instructions = _instructions(sass)
    products = [address for address, opcode, _ in instructions if _is_product(opcode)]
    jumps = [(re.search(r"0x(\w+)", rest), at) for at, opcode, rest in instructions if opcode.startswith("BRA")]
    loops = [(int(target[1], 16), at) for target, at in jumps if target]
    start, stop = min((loop for loop in loops if loop[0] <= products[0] <= loop[1]), key=lambda loop: loop[1] - loop[0])
    return Counter(opcode for address, opcode, _ in instructions if start <= address <= stop)


def _is_product(opcode: str) -> bool:
    return "MMA" in opcode and "HFMA" not in opcode


def _instructions(sass: str) -> list[tuple[int, str, str]]:
    found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);", sass)
    return [(int(address, 16), opcode, operands) for address, opcode, operands in found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("cases", nargs="+", type=parse_case, metavar=CASE_FORM)
    arguments = parser.parse_args()
    with absent_gpu(arguments.target) as gpu:
        for layer, name in chain(*arguments.cases):
            operations(layer, torch.device("cpu"))[name]()
            print(json.dumps({"layer": layer, "operation": name} | asdict(measure(gpu.last_launch))), flush=True)


if __name__ == "__main__":
    main()
