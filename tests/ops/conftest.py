import pytest
import torch

from .interpreter import remember_types


@pytest.fixture
def backend(backend):
    if backend.is_interpreted:
        remember_types()
    return backend


@pytest.fixture
def two_threads():
    """With one, the C kernels do not split a context."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
