import pytest

from .interpreter import remember_types


@pytest.fixture
def backend(backend):
    if backend.is_interpreted:
        remember_types()
    return backend
