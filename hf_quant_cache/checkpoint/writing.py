"""Write scales: alone, or into a copy of a checkpoint in compressed-tensors' format."""

import json
import os
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from .export import Export
from .files import MODEL_CONFIG, OWN_FILE, VLLM_FILE, WEIGHTS, WEIGHTS_INDEX, CheckpointFiles
from .leftovers import FILE_LIST, SCALES_SHARD, file_list, sort_leftovers
from .origin import origin_of
from .producers import MODELOPT_CONFIG
from .scale_files import own_file_content
from .staging import check_writable, has_files, staged
from .weight_scales import check_weights

# Tokenizers, chat templates, the model's own code, its card and its licence. No other format's weights.
_COMPANIONS = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py", "*.md", "LICENSE*", "NOTICE*")
_COMPANION_PATTERNS = (*_COMPANIONS, "additional_chat_templates/*")
_SUPERSEDED = (OWN_FILE, VLLM_FILE, MODELOPT_CONFIG, FILE_LIST)


def check_destination(folder: Path, overwrite: bool, source: CheckpointFiles | None = None) -> None:
    """Everything that can be refused before the scales exist. With no `source`, only scales are to be written."""
    if source is None:
        _check_is_no_file(folder)
        if (folder / OWN_FILE).is_dir():
            raise ValueError(f"{folder / OWN_FILE} is a folder, so the scales cannot be written there.")
        check_writable(folder / OWN_FILE, overwrite)
        return
    _check_checkpoint_folder(folder, overwrite, source.folder)
    if has_files(folder):
        shards = set(source.weight_map.values())
        added = () if shards == {WEIGHTS} else (SCALES_SHARD, WEIGHTS_INDEX)
        sort_leftovers(folder, {*_companions(source.download(_COMPANION_PATTERNS)), *shards, *added})


def _check_is_no_file(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. The output is a folder.")


def _check_checkpoint_folder(folder: Path, overwrite: bool, origin: Path | None) -> None:
    _check_is_no_file(folder)
    if origin is not None and origin.is_dir():
        _protect_source(origin, folder)
    check_writable(folder, overwrite)
    if has_files(folder) and not _holds_checkpoint(folder):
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


def write_checkpoint(
    fields: dict[str, Any], source: CheckpointFiles | PreTrainedModel, folder: Path, overwrite: bool
) -> None:
    _check_checkpoint_folder(folder, overwrite, _folder_of(source))
    stale: list[str] = []
    with staged(folder, overwrite, stale) as output:
        files = source if isinstance(source, CheckpointFiles) else _saved(source, output.with_name("source"))
        export = Export(files)
        config, scales = export.config_and_tensors(fields)
        shards = sorted(set(files.weight_map.values()))
        origin = files.download([*_COMPANION_PATTERNS, *shards])
        if files is source:
            _protect_source(origin, folder)
        for name in _companions(origin):
            (output / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(origin / name, output / name)
        _write_json(config, output / MODEL_CONFIG)
        if shards == [WEIGHTS]:
            _write_shard(origin / WEIGHTS, output / WEIGHTS, export.old_scales, scales)
        else:
            _write_shards(files, origin, output, export.old_scales, scales)
        for shard in output.rglob("*.safetensors"):  # safetensors makes its files readable by their owner alone.
            shutil.copymode(output / MODEL_CONFIG, shard)
        written = file_list(output)
        _write_json(written, output / FILE_LIST)
        ours, left = sort_leftovers(folder, written["sha256"])
        stale += ours
    if left:
        warnings.warn(
            f"{folder} still holds {', '.join(sorted(left))}, which you added and transformers will load with the new "
            "checkpoint. Delete what belongs to another model.",
            stacklevel=3,
        )
    if export.warning:
        warnings.warn(export.warning, stacklevel=3)


def _folder_of(source: CheckpointFiles | PreTrainedModel) -> Path | None:
    if isinstance(source, CheckpointFiles):
        return source.folder
    if (origin := origin_of(source)) is not None and origin["files"] is not None:
        return CheckpointFiles(**origin["files"]).folder
    return Path(source.name_or_path) if os.path.isdir(source.name_or_path) else None


def _saved(model: PreTrainedModel, folder: Path) -> CheckpointFiles:
    check_weights(model)
    model.save_pretrained(folder)
    return CheckpointFiles(folder)


def _protect_source(origin: Path, folder: Path) -> None:
    paths = (origin, *filter(Path.is_file, origin.iterdir()))  # Its files may be links, as in the hub's cache.
    if any(path.resolve().is_relative_to(folder.resolve()) for path in paths):
        raise ValueError(f"{folder} holds the source checkpoint, which is never changed. Choose another folder.")


def _companions(origin: Path) -> set[str]:
    paths = (path for pattern in _COMPANION_PATTERNS for path in origin.glob(pattern) if path.is_file())
    names = {path.relative_to(origin).as_posix() for path in paths}
    return {name for name in names if name not in _SUPERSEDED and not name.endswith(".index.json")}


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
