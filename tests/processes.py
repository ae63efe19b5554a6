"""Processes that start at once: the imports take seconds, so each is a fork of one process that has done them."""

import multiprocessing
import os
from multiprocessing import forkserver
from unittest.mock import patch


def warm_context():
    """A `multiprocessing` context whose processes have one thread and no GPU, which a fork could not use."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.serving.ranks", "tests.cli.servers", "hf_quant_cache.cli.server"])
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1"):
        forkserver.ensure_running()
    return context
