"""Reading and writing KV scales. Everything here takes and returns plain data."""

from .files import CheckpointFiles
from .reading import StoredScheme, declares_kv_scheme, read_scheme
from .writing import protect_source, write_checkpoint, write_scales

__all__ = [
    "CheckpointFiles",
    "StoredScheme",
    "declares_kv_scheme",
    "protect_source",
    "read_scheme",
    "write_checkpoint",
    "write_scales",
]
