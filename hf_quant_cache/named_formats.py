"""How a command line names a cache: by its format, or by a folder with its config."""

import os
from typing import Any

from .config import BACKEND, DYNAMIC_FORMATS
from .config import CompressedTensorsQuantizedCacheConfig as Config


def cache_settings(name: str | None, folder: str | os.PathLike[str] | None) -> Config | dict[str, Any]:
    """A `cache_config` for `generate`. With neither argument: the checkpoint's scheme, else dynamic int8."""
    if folder is not None:
        if name is not None:
            raise ValueError(f"The config in {folder} has a format of its own. Give that or {name}, not both.")
        return Config.from_pretrained(folder)
    if name is None:
        return {"backend": BACKEND}
    if name not in DYNAMIC_FORMATS:
        raise ValueError(f"There is no cache format {name!r}. Choose one of: {', '.join(DYNAMIC_FORMATS)}.")
    config = Config._dynamic_format(name)
    # A bare dtype leaves a checkpoint of that dtype its own scales.
    return {"backend": BACKEND, "dtype": name} if config.dtype == name else config


def describe_format(config: Config) -> str:
    return f"{'dynamic' if config.is_dynamic else 'static'} {config._format}"
