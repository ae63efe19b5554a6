"""Jobs that may crash, or leave a GPU's context unusable. Each gets a process of its own."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from multiprocessing import get_context
from typing import Any

import torch

from ..ops.first_use import in_one_line

Job = tuple[Any, ...]
_WORKERS = min(max((os.cpu_count() or 1) - 2, 1), 14)


def faults_of(check: Callable[..., None], jobs: Iterable[Job]) -> Iterator[tuple[Job, str | None]]:
    """Each job as it ends, with what went wrong in `check(*job)` if anything did."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Else an import that looks for a GPU spoils it for the forks.
    context = get_context("forkserver")
    context.set_forkserver_preload([__name__, "hf_quant_cache.ops.triton"])  # Imports take longer than most jobs.

    def run(job: Job) -> str | None:
        with ProcessPoolExecutor(1, context) as process:
            future = process.submit(_fault, check, job)
            return "its process crashed" if future.exception() else future.result()

    threads = ThreadPoolExecutor(_WORKERS)
    try:
        futures = {threads.submit(run, job): job for job in jobs}
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _fault(check: Callable[..., None], job: Job) -> str | None:
    torch.set_num_threads(1)
    try:
        check(*job)
    except Exception as error:
        return in_one_line(error)
    return None
