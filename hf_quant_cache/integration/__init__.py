"""The hooks into transformers and compressed-tensors. None changes anything for other caches."""

from functools import partial
from importlib.util import find_spec

from ..cache import CompressedTensorsCache
from ..cache.history import LazyStates
from . import attention_name, inline_attention, patch
from .latent_attention import watch_latent_modules
from .patches import BORROWED, PATCHES

__all__ = ["install", "uninstall"]


def install() -> None:
    """Runs at import. The hooks that only a cache needs wait until the first one is built."""
    for name in BORROWED:
        patch.resolve(name)
    patch.active[:] = [each for each in PATCHES if find_spec(each.library)]  # compressed-tensors may be absent.
    patch.install(patch.When.IMPORT)
    attention_name.register()
    LazyStates.defer = inline_attention.defer
    CompressedTensorsCache._on_creation[:] = [partial(patch.install, patch.When.FIRST_CACHE), watch_latent_modules]


def uninstall() -> None:
    """Remove every hook. Existing caches keep working, by the dequantizing route."""
    patch.active.clear()
    LazyStates.defer = None
    attention_name.unregister()
    for each in PATCHES:
        each.remove()
