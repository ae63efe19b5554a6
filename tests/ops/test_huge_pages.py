import re
from pathlib import Path

import pytest
import torch

from hf_quant_cache import ops
from hf_quant_cache.formats import INT8, Scheme
from hf_quant_cache.ops import huge_pages


def flags_of_memory_at(address):
    for start, stop, flags in re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text()):
        if int(start, 16) <= address < int(stop, 16):
            return flags.split()
    raise LookupError(address)


@pytest.mark.skipif(not huge_pages.ARE_ALLOWED, reason="needs Linux's huge pages")
def test_a_large_store_asks_for_huge_pages():
    """It is larger than anything that malloc would reuse, so the advice is not someone else's."""
    states = torch.empty(1, 8, 1, 128)
    pages = ops.allocate((Scheme(INT8),) * 2, states, states, 4000, 64).pages
    assert "hg" in flags_of_memory_at(pages.data_ptr() + pages.nbytes // 2)
