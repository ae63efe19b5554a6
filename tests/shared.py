"""Optional reference material that is not part of the repository: checkpoints from real tools, and WikiText-2."""

import os
from pathlib import Path

import pytest


def shared_path(*parts):
    """A path under `$HF_QUANT_CACHE_SHARED`. Skips the test when that folder is not there."""
    root = os.environ.get("HF_QUANT_CACHE_SHARED")
    if not root or not Path(root).is_dir():
        pytest.skip("HF_QUANT_CACHE_SHARED does not name a folder")
    return Path(root).joinpath(*parts)
