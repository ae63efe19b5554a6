"""Programs that compile Triton's kernels, which the tests' own process only interprets."""

import gc
import io
import json
import os
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import cache
from importlib import import_module
from multiprocessing import get_context
from unittest.mock import patch


def printed_by(module, *arguments, path=(), **variables):
    """The lines of JSON from `python -m`. Imports take seconds, so it runs in a fork of a process that has them."""
    output = _warm_process().submit(_in_a_fork, module, arguments, list(map(str, path)), variables).result()
    return [json.loads(line) for line in output.splitlines()]


@cache
def _warm_process():
    pool = ProcessPoolExecutor(1, get_context("spawn"))
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", TRITON_DISABLE_LINE_INFO="1"):
        os.environ.pop("TRITON_INTERPRET", None)
        pool.submit(_import).result()
    return pool


def _import():
    gc.disable()
    import_module("hf_quant_cache.ops.triton")
    gc.freeze()
    gc.enable()


def _in_a_fork(*program):
    with ProcessPoolExecutor(1, get_context("fork")) as fork:  # A process keeps its driver and its target.
        return fork.submit(_run, *program).result()


def _run(module, arguments, path, variables):
    sys.argv[1:], sys.path[:0] = arguments, path
    os.environ.update(variables)
    with redirect_stdout(io.StringIO()) as output:
        runpy.run_module(module, run_name="__main__")
    return output.getvalue()
