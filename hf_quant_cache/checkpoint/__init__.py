"""Reading and writing KV scales. Everything here takes and returns plain data."""

from .files import CheckpointFiles
from .reading import StoredScheme, read_scheme
from .writing import write_checkpoint, write_scales

__all__ = [
    "CheckpointFiles",
    "StoredScheme",
    "read_scheme",
    "write_checkpoint",
    "write_scales",
]
