"""Processes that start at once: the imports take seconds, so each is a fork of one process that has done them."""

import gc
import multiprocessing
import os
import socket
import sys
from multiprocessing import forkserver
from unittest.mock import patch

import torch


def warm_context():
    """A `multiprocessing` context whose processes have one thread and no GPU, which a fork could not use."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.serving.ranks", "tests.cli.servers", "hf_quant_cache.cli.server"])
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1"):
        forkserver.ensure_running()
    return context


def run_ranks(count, function, *arguments):
    """Calls `function` in each of `count` processes, as torchrun would start them on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(count)}
    shared |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    environments = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
    ranks = [warm_context().Process(target=_run_rank, args=(each, function, arguments)) for each in environments]
    for rank in ranks:
        rank.start()
    try:
        assert [rank.join(200) or rank.exitcode for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()


def _run_rank(environment, function, arguments):
    os.environ.update(environment)
    gc.freeze()
    function(*arguments)
    torch.distributed.destroy_process_group()
