"""A checkpoint's files, in a local folder or on the hub, fetched one at a time and only when asked for."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property, partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, is_offline_mode, snapshot_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff, httpx
from torch import Tensor

from .safetensors_ranges import SafetensorsFile

MODEL_CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
OWN_FILE = "kv_cache_config.json"
VLLM_FILE = "kv_cache_scales.json"

MAX_CONFIG_BYTES = 16 * 2**20
MAX_INDEX_BYTES = 128 * 2**20
# A hub file up to this size is downloaded, and so is there offline. Of a larger one, only byte ranges are fetched.
MAX_DOWNLOAD_BYTES = 16 * 2**20


class _RangesUnsupportedError(Exception):
    """Some mirrors answer a request for a byte range with the whole file."""


class CheckpointFiles:
    """`shards` names the files of weights, where those are known. With `is_hub_id`, no folder is taken for `source`."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        subfolder: str | None = None,
        local_files_only: bool = False,
        cache_dir: str | os.PathLike[str] | None = None,
        force_download: bool = False,
        shards: list[str] | None = None,
        is_hub_id: bool = False,
    ) -> None:
        self.source, self.shards = os.fspath(source), shards
        local = Path(self.source).expanduser()
        self.named_file = None  # Set where the source is a file of scales, and not its folder.
        if os.path.isfile(local) and local.name in (OWN_FILE, VLLM_FILE):
            local, self.named_file = local.parent, local.name
        if not self.source or os.path.isfile(local):
            raise ValueError(f"{self.source!r} is not a folder. Pass the checkpoint's folder, or a hub id.")
        self._subfolder = subfolder or ""
        self.folder = local / self._subfolder if not is_hub_id and (local.is_dir() or shards) else None
        self._hub: dict[str, Any] = {
            "revision": revision,
            "token": token,
            "cache_dir": cache_dir,
            "local_files_only": local_files_only or is_offline_mode(),
            "force_download": force_download,
        }
        self._opened: dict[str, SafetensorsFile] = {}

    @property
    def hub_arguments(self) -> dict[str, Any]:
        return self._hub | {"subfolder": self._subfolder}

    @property
    def is_offline(self) -> bool:
        """Whether a file that seems absent may only be missing from the hub's cache."""
        return self.folder is None and self._hub["local_files_only"]

    def pin_to_cached_commit(self) -> bool:
        """Whether the model's config is on this machine. Later files then come from its commit."""
        return self._path(MODEL_CONFIG, local_files_only=True) is not None

    def json(self, name: str, max_bytes: int = MAX_CONFIG_BYTES) -> dict[str, Any] | None:
        """The object in a JSON file, or None if there is no such file."""
        if (path := self._path(name)) is None:
            return None
        if path.stat().st_size > max_bytes:
            raise ValueError(f"{path} is larger than the limit of {max_bytes // 2**20} MiB.")
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object.")
        return content

    @cached_property
    def index(self) -> dict[str, Any] | None:
        # transformers ignores an index that lies beside a single file of weights.
        if self.folder is not None and (self.folder / WEIGHTS).is_file():
            return None
        return self.json(WEIGHTS_INDEX, MAX_INDEX_BYTES)

    @cached_property
    def weight_map(self) -> dict[str, str]:
        """The file that holds each tensor."""
        if self.shards is not None or self.index is None:
            shards = [WEIGHTS] if self.shards is None else self.shards
            if self.shards is None and self.folder is not None and not (self.folder / WEIGHTS).is_file():
                shards = sorted(path.name for path in self.folder.glob("*.safetensors")) or shards
            return {name: shard for shard in shards for name in self.open(shard).names}
        weight_map = self.index.get("weight_map")
        if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
            raise ValueError(f"{WEIGHTS_INDEX} in {self.source} needs a `weight_map` from tensor names to file names.")
        for shard in set(weight_map.values()):
            # By name, not by resolved path: the hub's cache is made of links that leave the folder.
            path = PureWindowsPath(shard)  # Splits at either kind of slash.
            if path.anchor or ".." in path.parts:
                raise ValueError(f"{WEIGHTS_INDEX} in {self.source} points outside its folder, at {shard!r}.")
        return weight_map

    def tensors(self, names: Iterable[str]) -> dict[str, Tensor]:
        by_shard = defaultdict(list)
        for name in names:
            by_shard[self.weight_map[name]].append(name)
        return {
            name: tensor for shard, held in by_shard.items() for name, tensor in self.open(shard).tensors(held).items()
        }

    def open(self, shard: str) -> SafetensorsFile:
        if shard not in self._opened:
            self._opened[shard] = self._open_remotely(shard) or self._open_on_disk(shard)
        return self._opened[shard]

    def check_local_weights(self) -> None:
        """Refuse a damaged folder in a sentence, before transformers trips over it."""
        if self.folder is not None:
            self.json(MODEL_CONFIG)
            for shard in set(self.weight_map.values()):
                self.open(shard)

    def download(self, patterns: Iterable[str]) -> Path:
        """The local folder of config.json, with each file that matches a pattern. Offline, those that are cached."""
        if (config := self._path(MODEL_CONFIG)) is None:
            raise ValueError(f"Cannot find {MODEL_CONFIG} in {self.source}.")
        if self.folder is None and not self._hub["local_files_only"]:
            allowed = [str(PurePosixPath(self._subfolder, pattern)) for pattern in patterns]
            snapshot_download(self.source, allow_patterns=allowed, **self._hub)
        return config.parent

    def shard_path(self, shard: str) -> Path:
        if not shard.endswith(".safetensors") or (path := self._path(shard)) is None:
            raise ValueError(
                f"Cannot find {shard} in {self.source}. Only safetensors files are read, never pickled ones: "
                "check the connection, complete the download, or save the model again with transformers."
            )
        return path

    def _open_on_disk(self, shard: str) -> SafetensorsFile:
        path = self.shard_path(shard)
        return SafetensorsFile(str(path), path.stat().st_size, partial(_read_local, path))

    def _open_remotely(self, shard: str) -> SafetensorsFile | None:
        """None where the whole file is at hand, or is the better thing to fetch."""
        if self.folder is not None or self._hub["local_files_only"]:
            return None
        if not self._hub["force_download"] and self._path(shard, local_files_only=True):
            return None
        url = hf_hub_url(self.source, shard, subfolder=self._subfolder, revision=self._hub["revision"])
        try:
            size = get_hf_file_metadata(url, token=self._hub["token"]).size
            if size is None or size <= MAX_DOWNLOAD_BYTES:
                return None
            read = partial(_read_remote, url, build_hf_headers(token=self._hub["token"]))
            return SafetensorsFile(f"{shard} of {self.source}", size, read)
        except (httpx.HTTPError, EntryNotFoundError, _RangesUnsupportedError):
            return None

    def _path(self, name: str, **overrides: Any) -> Path | None:
        if self.folder is not None:
            return self.folder / name if _is_file_or_broken_link(self.folder / name) else None
        try:
            path = Path(hf_hub_download(self.source, name, **self.hub_arguments | overrides))
        except LocalEntryNotFoundError as error:
            self._check_absent(name, error.__cause__)
            return None
        except EntryNotFoundError:
            return None
        except (HFValidationError, HfHubHTTPError) as error:
            raise ValueError(
                f"{self.source} is not a local folder, and the hub did not serve it. "
                f"Check the name, the revision and your token. ({error})"
            ) from error
        # The path is `snapshots/COMMIT/subfolder/name`. Further files come from that commit, even if a branch moves.
        self._hub["revision"] = path.parts[-1 - len(PurePosixPath(self._subfolder, name).parts)]
        return path

    def _check_absent(self, name: str, cause: BaseException | None) -> None:
        """The client reports all that can go wrong as a file that is not cached. Offline, there is no cause."""
        if cause is None or (isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404):
            return  # A mirror's 404 lacks the header by which the client knows a missing file.
        if isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout) and self.pin_to_cached_commit():
            self._hub["local_files_only"] = True  # Without a network, transformers goes on from the cache too.
            return
        raise ValueError(
            f"The hub did not say whether {self.source} has a {name} ({cause}). Check the connection and try again, "
            "or set HF_HUB_OFFLINE=1 to go by the cached files."
        ) from cause


def _is_file_or_broken_link(path: Path) -> bool:
    return os.path.lexists(path) and not path.is_dir()


def _read_local(path: Path, start: int, stop: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(stop - start)


def _read_remote(url: str, headers: dict[str, str], start: int, stop: int) -> bytes:
    headers = headers | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    try:
        with http_stream_backoff("GET", url, headers=headers, follow_redirects=True, timeout=60) as response:
            hf_raise_for_status(response)
            if response.status_code != 206:
                raise _RangesUnsupportedError
            return response.read()
    except httpx.TransportError as error:
        raise ConnectionError(f"Cannot read {url}: {error}") from error
