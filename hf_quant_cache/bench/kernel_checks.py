"""Checks variants of the Triton kernels on this GPU as their first use would, in parallel, and reports each at once.

python -m hf_quant_cache.bench.kernel_checks int8 int4:decode+mask int8/dynamic/512+64:decode --json checks.json
"""

import argparse
import json
import os
import sys
import warnings
from itertools import chain
from pathlib import Path

import torch

from ..linears import triton as linear_kernels
from ..linears.self_check import find_fault
from ..ops.first_use import BACKEND_VARIABLE
from .isolation import faults_of
from .variants import CASE_FORM, operations, parse_case

LINEAR = "linear"  # In place of a cache's format: the product with FP8 weights.


def _check(layer: str, name: str, is_toy: bool) -> None:
    os.environ.pop(BACKEND_VARIABLE, None)
    warnings.filterwarnings("error", "hf_quant_cache's kernel")
    device = torch.device("cpu" if is_toy else "cuda:0")
    if layer != LINEAR:
        operations(layer, device, is_toy)[name]()
    elif fault := find_fault(linear_kernels, device):
        raise ArithmeticError(fault)
    if not is_toy:
        torch.cuda.synchronize()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", type=parse_case, metavar=CASE_FORM)
    parser.add_argument("--json", type=argparse.FileType("x"), metavar="FILE", help="a new file for the results")
    parser.add_argument("--toy", action="store_true", help="rehearse on the CPU, with TRITON_INTERPRET=1")
    arguments = parser.parse_args()
    if not (arguments.toy or torch.cuda.is_available()):
        parser.error("this needs a GPU")
    rows = []
    for (layer, name, _), fault in faults_of(_check, [(*pair, arguments.toy) for pair in chain(*arguments.cases)]):
        rows.append({"layer": layer, "operation": name, "fault": fault})
        print(f"{layer}:{name}", f"FAILED {fault}" if fault else "ok", flush=True)
        if arguments.json:
            Path(arguments.json.name).write_text(json.dumps({"checks": rows}, indent=1) + "\n")
    return any(row["fault"] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
