"""The hooks into transformers and compressed-tensors. None changes anything for other caches."""

from ..cache import CompressedTensorsCache
from . import attention, attention_name, batching, bypass, forward, generation, loading, padding, prefill

__all__ = ["install", "uninstall"]

_CACHE_PATCHES = (
    attention.INTERFACE_HOOK,
    attention.SDPA_GUARD,
    forward.CALL_HOOK,
    padding.MASK_HOOK,
    prefill.PREFILL_HOOK,
    *bypass.PATCHES,
)


def install() -> None:
    """Runs at import. The hooks that only a cache needs wait until the first one is built."""
    generation.install()
    attention_name.register()
    for patch in (*batching.PATCHES, loading.LOAD_HOOK):
        patch.install()
    CompressedTensorsCache._on_creation[:] = [patch.install for patch in _CACHE_PATCHES]


def uninstall() -> None:
    """Remove every hook. Existing caches keep working, by the dequantizing route."""
    CompressedTensorsCache._on_creation.clear()
    generation.uninstall()
    attention_name.unregister()
    for patch in (*batching.PATCHES, loading.LOAD_HOOK, *_CACHE_PATCHES):
        patch.remove()
