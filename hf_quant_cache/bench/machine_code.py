"""Compiles the Triton kernels for a GPU that need not be present, and prints what they became.

python -m hf_quant_cache.bench.machine_code sm_90 int8 int4:decode,prefill fp8/static/256

Triton 3.6 mixes up the targets of one process, so give each its own.
"""

import argparse
import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch

from .. import ops
from ..formats import STORED_TYPES
from ..ops.self_check import empty_sequences, sample_layout
from .absent_gpu import TARGETS, Launch, absent_gpu, cuobjdump

USUAL_OPERATIONS = ("write", "scatter", "read", "decode", "prefill")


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


def operations(code: str, scales: str = "dynamic", width: int | str = 128) -> dict[str, Callable[[], Any]]:
    """Calls on one layer with 32,768 tokens, whose memory is never touched.

    Its heads are Llama-3.1-8B's. A width such as `512+64` is a latent, which DeepSeek V3's 128 heads share.
    """
    widths = [int(part) for part in str(width).split("+")]
    tokens, is_latent = 32768, len(widths) > 1
    heads, query_heads = (1, 128) if is_latent else (8, 32)
    layout = partial(sample_layout, STORED_TYPES[code], scales == "dynamic", heads, widths[0], value_width=widths[-1])
    query = torch.empty(1, query_heads, 512, sum(widths), dtype=torch.bfloat16)
    states = query.new_empty(1, heads, 512, widths[0]), query.new_empty(1, heads, 512, widths[-1])
    (pool, _), (store, context) = (
        empty_sequences(layout(is_centred), "triton", query.device, tokens) for is_centred in (False, True)
    )
    context = context._replace(length=tokens - 512)
    attend, causal = partial(ops.attend, store, context), ops.Scoring(0.1, causal_window=tokens, is_latent=is_latent)
    decode = partial(attend, query[:, :, :1], new=(states[0][:, :, :1], states[1][:, :, :1]))
    masked = causal._replace(mask=torch.empty(1, 1, 1, tokens, dtype=torch.bool))
    options = ops.Scoring(0.1, 50.0, torch.empty(query_heads), torch.empty(1, 1, 512, tokens), 1000, is_latent)
    return {
        "write": partial(ops.write, store, context, *states),
        "scatter": partial(ops.scatter, pool, torch.arange(512), *(side[0].transpose(0, 1) for side in states)),
        "read": partial(ops.read, store, context),
        "decode": partial(decode, causal),
        "prefill": partial(attend, query, causal, own=states),
        "decode+mask": partial(decode, masked),
        "decode+chosen": partial(decode, causal._replace(chosen=torch.empty(1, 1, 1, 2048, dtype=torch.int32))),
        "decode+options": partial(attend, query[:, :, :4], options._replace(mask=torch.empty(1, 1, 4, tokens))),
        "prefill+options": partial(attend, query, options, own=states),
    }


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
    parser.add_argument("cases", nargs="+", metavar="DTYPE[/dynamic|static[/WIDTH]][:OPERATION,...]")
    arguments = parser.parse_args()
    with absent_gpu(arguments.target) as gpu:
        for case in arguments.cases:
            layer, _, names = case.partition(":")
            calls = operations(*layer.split("/"))
            for name in names.split(",") if names else USUAL_OPERATIONS:
                calls[name]()
                print(json.dumps({"layer": layer, "operation": name} | asdict(measure(gpu.last_launch))), flush=True)


if __name__ == "__main__":
    main()
