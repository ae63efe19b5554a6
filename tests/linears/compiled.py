"""Compiles the Triton kernels for a GPU. It is a program, since the tests' own process interprets.

python -m tests.linears.compiled sm_80 emulate|measure [CASE ...]
"""

import json
import sys

import torch

from hf_quant_cache.bench.absent_gpu import absent_gpu
from hf_quant_cache.linears import reference, triton
from hf_quant_cache.linears.self_check import assert_close

from .cases import Case

CASES = {  # With the experts' ends.
    "few": (Case(3, 512, 40, torch.bfloat16, has_bias=True), None),
    "many": (Case(40, 256, 40, torch.bfloat16), None),
    "blocks": (Case(40, 256, 40, torch.bfloat16, reference.Rounding.UNROUNDED, is_grouped=True), None),
    "experts": (Case(6, 256, 3 * 32, torch.float16, is_grouped=True), [2, 2, 5]),
}


def product(kernels, name):
    case, ends = CASES[name]
    rows, codes, scales, bias, rounding = case.arguments()
    if ends is None:
        return kernels.multiply(rows, codes, scales, bias, rounding)
    weight = (each.unflatten(0, (len(ends), -1)) for each in (codes, scales))
    return kernels.multiply_experts(rows, *weight, torch.tensor(ends).int(), rounding)


def emulate(target, names):
    from ptx_emulator import emulated_gpu

    with emulated_gpu(target) as gpu:
        properties = gpu.get_device_properties(0) | {"multiprocessor_count": 2}
        gpu.get_device_properties = lambda device: properties
        for name in names:
            assert_close(product(triton, name), product(reference, name))
            yield [launch.kernel for launch in gpu.launches[-2:]]


def measure(target, names):
    with absent_gpu(target) as gpu:
        for name in names:
            product(triton, name)
            binary, metadata, *_ = gpu.last_launch
            yield {"case": name, "registers": binary.registers, "spills": binary.spills, "shared": metadata.shared}


if __name__ == "__main__":
    target, action, *names = sys.argv[1:]
    for result in {"emulate": emulate, "measure": measure}[action](target, names or CASES):
        print(json.dumps(result), flush=True)
