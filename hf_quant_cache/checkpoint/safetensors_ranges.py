"""Read a few small tensors out of a safetensors file by byte range, so that the file may as well be remote."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
MAX_TENSOR_BYTES = 2**16
_LENGTH_BYTES = 8
_PARALLEL_READS = 8


class SafetensorsFile:
    def __init__(self, name: str, size: int, read: Callable[[int, int], bytes]) -> None:
        """`read` takes a start and a stop offset."""
        self._name, self._read = name, read
        length = int.from_bytes(read(0, min(_LENGTH_BYTES, size)), "little")
        self._data_start = _LENGTH_BYTES + length
        if length > MAX_HEADER_BYTES or self._data_start > size:
            raise self._damaged("its header does not fit in it")
        try:
            self._entries = json.loads(read(_LENGTH_BYTES, self._data_start))
            self._entries.pop("__metadata__", None)
            self._spans = {name: range(*entry["data_offsets"]) for name, entry in self._entries.items()}
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise self._damaged("its header is not a table of tensors") from error
        self.names, self.data_bytes = list(self._spans), max((span.stop for span in self._spans.values()), default=0)
        if (expected := self._data_start + self.data_bytes) != size:
            raise self._damaged(f"its header describes {expected:,} bytes and it has {size:,}")

    def tensors(self, names: list[str]) -> dict[str, Tensor]:
        with ThreadPoolExecutor(_PARALLEL_READS) as pool:
            return dict(zip(names, pool.map(self._tensor, names), strict=True))

    def _tensor(self, name: str) -> Tensor:
        if name not in self._spans:
            raise ValueError(f"The shard index places `{name}` in {self._name}, which does not hold it.")
        span = self._spans[name]
        if not 0 <= span.start < span.stop <= span.start + MAX_TENSOR_BYTES:
            raise ValueError(f"`{name}` is empty or over {MAX_TENSOR_BYTES:,} bytes, so it is not a KV cache's scale.")
        data = self._read(self._data_start + span.start, self._data_start + span.stop)
        # Wrapped as a file of its own, which leaves dtypes and shapes to the library.
        header = json.dumps({name: self._entries[name] | {"data_offsets": [0, len(data)]}}).encode()
        try:
            return safetensors.torch.load(len(header).to_bytes(_LENGTH_BYTES, "little") + header + data)[name]
        except (SafetensorError, KeyError) as error:
            raise self._damaged(f"`{name}` cannot be read ({error})") from error

    def _damaged(self, cause: str) -> ValueError:
        return ValueError(f"{self._name} is truncated or damaged: {cause}. Download or copy it again.")
