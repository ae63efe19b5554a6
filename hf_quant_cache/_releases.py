"""Naming the cause when another library has changed. This imports none of them, so it can watch their imports."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from packaging.specifiers import SpecifierSet

TRANSFORMERS = ">=5.17.0,<5.28"  # As in setup.cfg. We replace private functions, so each release has to be tested.
_LIBRARIES = ("transformers", "compressed_tensors")


def unsupported(library: str, cause: str) -> ImportError:
    remedy = f'"transformers{TRANSFORMERS}"' if library == "transformers" else f"an earlier {library}"
    return ImportError(
        f"hf-quant-cache does not work with {library} {version(library)}: {cause.rstrip('.')}. "
        f"Upgrade hf-quant-cache, or install {remedy}."
    )


@contextmanager
def naming_the_release() -> Iterator[None]:
    """For our own imports and look-ups, where a name that one of those libraries lacks is no mistake of the user's."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        if isinstance(error, ImportError):
            module = error.name or ""
        else:
            module = error.obj.__name__ if inspect.ismodule(error.obj) else getattr(error.obj, "__module__", "")
        is_absent = isinstance(error, ModuleNotFoundError) and module in _LIBRARIES
        if (library := module.partition(".")[0]) not in _LIBRARIES or is_absent:
            raise
        raise unsupported(library, str(error)) from error


def warn_if_untested(release: str) -> None:
    """pip lets transformers be upgraded past our bound, and a method that it renames leaves our override unused."""
    if not SpecifierSet(TRANSFORMERS).contains(release, prereleases=True):
        warnings.warn(
            f"hf-quant-cache has not been tested with transformers {release}, and may fail or answer wrongly. "
            f'Upgrade hf-quant-cache, or install "transformers{TRANSFORMERS}".',
            stacklevel=2,
        )
