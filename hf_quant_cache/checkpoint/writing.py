"""Write scales: alone, or into a copy of a checkpoint in compressed-tensors' format."""

import json
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from .export import Export
from .files import MODEL_CONFIG, OWN_FILE, VLLM_FILE, WEIGHTS, WEIGHTS_INDEX, CheckpointFiles
from .producers import MODELOPT_CONFIG
from .scale_files import own_file_content
from .staging import check_writable, is_empty, staged

SCALES_SHARD = "kv_scales.safetensors"
# Tokenizers, chat templates, the model's own code, its card and its licence. No other format's weights.
_COMPANIONS = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py", "*.md", "LICENSE*", "NOTICE*")
_COMPANION_FOLDERS = ("additional_chat_templates",)
_SUPERSEDED = (OWN_FILE, VLLM_FILE, MODELOPT_CONFIG)
# What an earlier output may hold that a reader would take in place of the new weights or scales.
_STALE = (OWN_FILE, SCALES_SHARD, WEIGHTS, WEIGHTS_INDEX, "model-[0-9]*-of-[0-9]*.safetensors")
# transformers loads these with a model. Left from an earlier output, they may be the user's, or another model's.
_LOADED_TOO = (
    "adapter_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
)


def check_destination(folder: Path, overwrite: bool, source: CheckpointFiles | None = None) -> None:
    """Everything that can be refused before the scales exist. With no `source`, only scales are to be written."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. The output is a folder.")
    if source is None:
        if (folder / OWN_FILE).is_dir():
            raise ValueError(f"{folder / OWN_FILE} is a folder, so the scales cannot be written there.")
        check_writable(folder / OWN_FILE, overwrite)
        return
    if source.folder is not None:
        protect_source(source.folder, folder)
    check_writable(folder, overwrite)
    if folder.is_dir() and not is_empty(folder) and not _holds_checkpoint(folder):
        raise ValueError(f"{folder} is not a checkpoint, so it is not replaced. Choose a new or an empty folder.")


def _holds_checkpoint(folder: Path) -> bool:
    """Many programs have a config.json."""
    try:
        config = CheckpointFiles(folder).json(MODEL_CONFIG) or {}
    except ValueError:
        return False
    return "model_type" in config or "quantization_config" in config


def write_scales(fields: dict[str, Any], folder: Path, overwrite: bool) -> None:
    check_destination(folder, overwrite)
    with staged(folder / OWN_FILE, overwrite) as file:
        _write_json(own_file_content(fields), file)


def write_checkpoint(fields: dict[str, Any], source: CheckpointFiles, folder: Path, overwrite: bool) -> None:
    check_destination(folder, overwrite, source)
    export = Export(source)
    config, scales = export.config_and_tensors(fields)
    shards = sorted(set(source.weight_map.values()))
    origin = source.download([*_COMPANIONS, *(f"{name}/*" for name in _COMPANION_FOLDERS), *shards])
    protect_source(origin, folder)
    with staged(folder, overwrite, _STALE) as output:
        output.mkdir()
        _copy_companions(origin, output)
        _write_json(config, output / MODEL_CONFIG)
        if shards == [WEIGHTS]:
            _write_shard(origin / WEIGHTS, output / WEIGHTS, export.old_scales, scales)
        else:
            _write_shards(source, origin, output, export.old_scales, scales)
        for shard in output.rglob("*.safetensors"):  # safetensors makes its files readable by their owner alone.
            shutil.copymode(output / MODEL_CONFIG, shard)
        left = [name for name in _LOADED_TOO if (folder / name).exists() and not (output / name).exists()]
    if left:
        warnings.warn(
            f"{folder} still holds {', '.join(left)}, which the new checkpoint did not bring and transformers will "
            "load with it. Delete what belongs to another model.",
            stacklevel=3,
        )
    if export.warning:
        warnings.warn(export.warning, stacklevel=3)


def protect_source(origin: Path, folder: Path) -> None:
    paths = (origin, *filter(Path.is_file, origin.iterdir()))  # Its files may be links, as in the hub's cache.
    if any(path.resolve().is_relative_to(folder.resolve()) for path in paths):
        raise ValueError(f"{folder} holds the source checkpoint, which is never changed. Choose another folder.")


def _copy_companions(origin: Path, output: Path) -> None:
    for path in {path for pattern in _COMPANIONS for path in origin.glob(pattern)}:
        if path.is_file() and path.name not in _SUPERSEDED and not path.name.endswith(".index.json"):
            shutil.copyfile(path, output / path.name)
    for name in _COMPANION_FOLDERS:
        if (origin / name).is_dir():
            shutil.copytree(origin / name, output / name, copy_function=shutil.copyfile)


def _write_shards(
    source: CheckpointFiles, origin: Path, output: Path, dropped: set[str], scales: dict[str, Tensor]
) -> None:
    """The scales get a shard of their own, so the weights are plain copies and a reader needs one small file."""
    weight_map = {name: shard for name, shard in source.weight_map.items() if name not in dropped}
    kept = set(weight_map.values())
    for shard in kept:
        source.open(shard)  # Refuses a truncated one before anything is copied.
    for shard in kept | {SCALES_SHARD}:
        added = scales if shard == SCALES_SHARD else {}
        _write_shard(origin / shard if shard in kept else None, output / shard, dropped, added)
    weight_map |= dict.fromkeys(scales, SCALES_SHARD)
    size = sum(CheckpointFiles(output).open(shard).data_bytes for shard in kept | {SCALES_SHARD})
    metadata = ((source.index or {}).get("metadata") or {}) | {"total_size": size}
    _write_json({"metadata": metadata, "weight_map": weight_map}, output / WEIGHTS_INDEX)


def _write_shard(old: Path | None, new: Path, dropped: set[str], added: Mapping[str, Tensor]) -> None:
    new.parent.mkdir(parents=True, exist_ok=True)
    tensors: dict[str, Tensor] = {}
    metadata = {"format": "pt"}
    if old is not None:
        with safe_open(old, "pt") as file:
            names = set(file.keys())
            if not added and not names & dropped:
                shutil.copyfile(old, new)
                return
            tensors = {name: file.get_tensor(name) for name in names - dropped}  # Mapped, not read.
            metadata |= file.metadata() or {}
    save_file(tensors | dict(added), new, metadata)


def _write_json(content: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
