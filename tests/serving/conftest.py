import gc
from unittest.mock import Mock

import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """A manager collects garbage when it stops, which takes longer than most tests unless the imports are left out."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(params=[False, True], ids=["in step", "a step ahead"])
def ahead(request, monkeypatch):
    """A value for `use_async_batching`, which is the default on a GPU. A CPU gets streams that do nothing."""
    from transformers.generation.continuous_batching import input_outputs

    if request.param:
        monkeypatch.setattr(input_outputs.ContinuousBatchingAsyncIOs, "_supported_device_types", ("cpu",))
        monkeypatch.setattr(input_outputs, "create_device_stream", lambda device: Mock())
        monkeypatch.setattr(torch, "Event", lambda *args, **kwargs: Mock())
        monkeypatch.setattr(torch, "get_device_module", lambda *device: torch.cpu)
    return request.param
