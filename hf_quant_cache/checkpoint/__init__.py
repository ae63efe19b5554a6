"""Reading and writing KV scales. Everything here takes and returns plain data."""

from .files import CheckpointFiles
from .reading import StoredScheme, declares_kv_scheme, read_scheme

__all__ = ["CheckpointFiles", "StoredScheme", "declares_kv_scheme", "read_scheme"]
