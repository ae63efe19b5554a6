import pytest

from hf_quant_cache.linears import cpu, product

from ..conftest import _use_backend

BUILDS = ("avx512_bf16", "avx512", "avx2", "portable", "neon")


@pytest.fixture(params=["reference", *BUILDS, "triton"])
def kernels(request, monkeypatch):
    """The module that a device then gets, with that `device`."""
    name = request.param
    for backend in _use_backend("cpu" if name in BUILDS else name, monkeypatch):
        if name in BUILDS and cpu._kernels.use_build(name) != name:
            pytest.skip(f"this processor lacks {name}")
        module = product.kernels_for(product.torch.device(backend.device))
        assert module.__name__.endswith(backend.name)
        monkeypatch.setattr(module, "device", backend.device, raising=False)
        yield module
    cpu._kernels.use_build(None)
