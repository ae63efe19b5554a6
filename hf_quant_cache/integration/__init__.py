"""The hooks into transformers and compressed-tensors. None changes anything for other caches."""

from ..cache import CompressedTensorsCache
from . import attention, bypass
from .generation import GENERATE_HOOK

__all__ = ["install", "uninstall"]

_CACHE_PATCHES = (attention.SDPA_GUARD, *bypass.PATCHES)


def install() -> None:
    """Runs at import. The hooks that only a cache needs wait until the first one is built."""
    GENERATE_HOOK.install()
    attention.register_name()
    CompressedTensorsCache._on_creation[:] = [patch.install for patch in _CACHE_PATCHES]


def uninstall() -> None:
    """Remove every hook. Existing caches keep working, by the dequantizing route."""
    CompressedTensorsCache._on_creation.clear()
    attention.unregister_name()
    for patch in (GENERATE_HOOK, *_CACHE_PATCHES):
        patch.remove()
