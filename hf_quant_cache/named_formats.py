"""How a command line names a cache: by its format, or by a folder with its config."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .checkpoint.files import MODEL_CONFIG, OWN_FILE
from .config import BACKEND, DYNAMIC_FORMATS
from .config import CompressedTensorsQuantizedCacheConfig as Config
from .formats import DYNAMIC_TYPES


def cache_settings(
    name: str | None, given: str | os.PathLike[str] | Mapping[str, Any] | None
) -> Config | dict[str, Any]:
    """A `cache_config` for `generate`. With neither argument: the checkpoint's scheme, else dynamic int8."""
    if given is not None:
        if name is not None:
            raise ValueError(f"The config {given} has a format of its own. Give that or {name}, not both.")
        return {"backend": BACKEND, **given} if isinstance(given, Mapping) else _named_config(given)
    if name is None:
        return {"backend": BACKEND}
    if name not in DYNAMIC_FORMATS:
        raise ValueError(f"There is no cache format {name!r}. Choose one of: {', '.join(DYNAMIC_FORMATS)}.")
    return {"backend": BACKEND, "dtype": name}  # A bare dtype leaves a checkpoint of that dtype its own scales.


def _named_config(name: str | os.PathLike[str]) -> Config:
    """From a folder or a hub id. A format's name means dynamic scales, unless a config was saved under it."""
    is_saved = any(Path(name, file).is_file() for file in (OWN_FILE, MODEL_CONFIG))
    return Config.dynamic(str(name)) if is_format_name(name) and not is_saved else Config.from_pretrained(name)


def is_format_name(name: object) -> bool:
    return isinstance(name, str) and all(side in DYNAMIC_TYPES for side in name.split("/", 1))


def describe_format(config: Config) -> str:
    kind = "balanced" if config.key_balance else "dynamic" if config.is_dynamic else "static"
    return f"{kind} {config._format}{' (it varies by layer)' * bool(config.layer_dtypes)}"
