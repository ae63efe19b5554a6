"""What becomes of an earlier output's files. Each output lists its own, so that no other file is ever deleted."""

import hashlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from .files import MODEL_CONFIG, OWN_FILE, WEIGHTS, WEIGHTS_INDEX, CheckpointFiles
from .producers import OWN_SIGNATURE

FILE_LIST = "kv_cache_files.json"
SCALES_SHARD = "kv_scales.safetensors"

_WEIGHTS = (SCALES_SHARD, WEIGHTS, WEIGHTS_INDEX, "model-[0-9]*-of-[0-9]*.safetensors")
# transformers loads these with a model.
_SETTINGS = (
    *("adapter_config.json", "generation_config.json", "*processor_config.json", "chat_template.*"),
    *("tokenizer.json", "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"),
    *("*.model", "*.tiktoken", "vocab.json", "vocab.txt", "merges.txt"),
)


def file_list(output: Path) -> dict[str, Any]:
    paths = sorted(filter(Path.is_file, output.rglob("*")))
    return {"format_version": 1, "sha256": {path.relative_to(output).as_posix(): _digest(path) for path in paths}}


def sort_leftovers(folder: Path, replaced: Collection[str]) -> tuple[set[str], set[str]]:
    """Of the files that are not `replaced`: ours, which go, and those of the user that transformers would load.

    Refuses one that is not ours to delete, and that may be another model's.
    """
    if not folder.is_dir():
        return set(), set()
    files = CheckpointFiles(folder)
    listed = (files.json(FILE_LIST) or {}).get("sha256")
    weights, settings = (_matching(folder, patterns) - set(replaced) for patterns in (_WEIGHTS, _SETTINGS))
    if isinstance(listed, dict):
        left = {name for name in listed.keys() - set(replaced) if _lies_in(folder, name)}
        ours = {name for name in left if _digest(folder / name) == listed[name]}
        doubtful = (left | weights) - ours
    else:  # Earlier releases kept no list, but they signed the config that came with their weights.
        section = (files.json(MODEL_CONFIG) or {}).get("quantization_config")
        ours = weights if isinstance(section, dict) and section.items() >= OWN_SIGNATURE.items() else set()
        doubtful = (weights | settings) - ours
    if doubtful:
        raise ValueError(
            f"{folder} holds {', '.join(sorted(doubtful))}, which the new checkpoint would not replace and which may "
            "belong to another model. Only files that this package wrote, and that have not changed since, are "
            "deleted. Remove these yourself, or choose another folder."
        )
    return ours | _matching(folder, [OWN_FILE]), settings - ours


def _matching(folder: Path, patterns: Collection[str]) -> set[str]:
    return {path.name for pattern in patterns for path in folder.glob(pattern) if not path.is_dir()}


def _lies_in(folder: Path, name: str) -> bool:
    """The list may have come with a download, so its names are not trusted."""
    path = folder.resolve() / name
    return path.is_file() and path.resolve() == path and path.is_relative_to(folder.resolve())


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
