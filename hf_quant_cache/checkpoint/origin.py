"""Where a model's weights came from, and the KV scheme that lay beside them.

A model remembers only the name that it was asked for by: no revision, subfolder, token or working folder.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import PreTrainedModel

from .files import CheckpointFiles
from .reading import NoSchemeError, loaded_declaration, read_scheme, stored_dtype

_ATTRIBUTE = "_hf_quant_cache_origin"
# Loading and wrappers add, drop and reorder these.
_OUTER_MODULES = re.compile(r"\b(?:model|language_model|transformer|base_model|base_layer|_orig_mod)\.")
_COMPARED_VALUES = 64  # Of each tensor.

_tokens: dict[tuple[str, str], str | bool | None] = {}  # By hub id and commit. A pickled model must hold no token.


class Finding(TypedDict):
    """A scheme's `fields`, or why they cannot be had."""

    dtype: str | None
    fields: NotRequired[dict[str, Any]]
    warning: NotRequired[str | None]
    is_declared: NotRequired[bool]  # False for a file of scales, which compressed-tensors knows nothing of.
    error: NotRequired[str]
    is_of_other_weights: NotRequired[bool]


class Origin(TypedDict):
    """Plain data, so that a copy of the model has it too, and a pickle opens without this package."""

    files: dict[str, Any] | None  # The arguments of `CheckpointFiles`.
    stamps: list[tuple[int, ...]] | None  # Of local weights. A commit on the hub never changes.
    unread_weights: str | None  # A tensor that the weights need, and that loading dropped.
    finding: NotRequired[Finding | None]


def origin_of(model: nn.Module) -> Origin | None:
    """None unless this package saw the model load. Wrappers such as PEFT's pass the attribute on."""
    return getattr(model, _ATTRIBUTE, None)


def record_origin(
    model: PreTrainedModel, name: str, paths: list[Path], download: dict[str, Any], unread_weights: str | None
) -> None:
    """`paths` are the files of weights, and `download` has the hub arguments of `from_pretrained`."""
    origin = Origin(files=_file_arguments(name, paths, download), stamps=None, unread_weights=unread_weights)
    if origin["files"] is not None and not origin["files"]["is_hub_id"]:
        files = CheckpointFiles(**origin["files"])
        origin["stamps"] = _stamps(files)
        if finding := _find(files):  # Now, while the folder is as it was.
            origin["finding"] = finding
    configs = [model.config]
    with suppress(ValueError):  # It has several language models.
        configs.append(model.config.get_text_config(decoder=True))
    for part in model.modules():  # Some models generate through the language model inside them.
        if isinstance(part, PreTrainedModel) and any(part.config is config for config in configs):
            setattr(part, _ATTRIBUTE, origin)


def source_files(model: nn.Module) -> CheckpointFiles | None:
    """The files that the model was seen to load from, unless its weights there have changed since."""
    if (origin := origin_of(model)) is None or (arguments := origin["files"]) is None:
        return None
    files = CheckpointFiles(**arguments, token=_tokens.get((arguments["source"], arguments.get("revision", ""))))
    return files if arguments["is_hub_id"] or _stamps(files) == origin["stamps"] else None


def find_scheme(model: PreTrainedModel) -> Finding | None:
    """What the files that the model came from say. None if they have no scheme, or are out of reach."""
    if (origin := origin_of(model)) is None:
        return _find_for_unseen_model(model)
    if "finding" in origin:
        return origin["finding"]
    files = source_files(model)
    finding = None if files is None else _find(files)
    # Scales may yet be saved beside local weights, and the hub may answer next time.
    if (finding is None and origin["stamps"] is None) or (finding and "fields" in finding):
        origin["finding"] = finding
    return finding


def holds_weights_of(model: nn.Module, files: CheckpointFiles) -> bool:
    """Judged by the first values of each tensor that loading has at most rounded."""
    held = {_OUTER_MODULES.sub("", name): weight.data for name, weight in model.named_parameters()}
    verdicts = []
    for shard in set(files.weight_map.values()):
        with safe_open(files.shard_path(shard), "pt") as file:
            for name in file.keys():  # noqa: SIM118  It is no mapping.
                own, stored = held.get(_OUTER_MODULES.sub("", name)), file.get_slice(name)
                is_plain = type(own) is torch.Tensor and not own.is_meta and own.numel() and own.ndim
                if own is not None and is_plain and list(own.shape) == stored.get_shape():
                    pair = [rows.flatten()[:_COMPARED_VALUES].cpu() for rows in (own[:1], stored[:1])]
                    if all(each.is_floating_point() and each.element_size() > 1 for each in pair):
                        verdicts.append(torch.allclose(pair[0].float(), pair[1].float(), rtol=0.005, atol=1e-7))
    return bool(verdicts) and all(verdicts)


def _file_arguments(name: str, paths: list[Path], download: dict[str, Any]) -> dict[str, Any] | None:
    subfolder = download.get("subfolder") or ""
    if os.path.isdir(name):
        root, arguments = Path(name).absolute(), {"source": os.path.realpath(name), "is_hub_id": False}
    elif snapshot := next((up for up in paths[0].absolute().parents if up.parent.name == "snapshots"), None):
        # The path is `CACHE/REPOSITORY/snapshots/COMMIT/subfolder/name`.
        root, hub = snapshot, {"revision": snapshot.name, "cache_dir": str(snapshot.parents[2])}
        arguments = hub | {"source": name, "is_hub_id": True, "local_files_only": download.get("local_files_only")}
        _tokens[name, snapshot.name] = download.get("token")
    else:
        return None
    shards = [Path(os.path.relpath(path, root / subfolder)).as_posix() for path in paths]
    return arguments | {"subfolder": subfolder, "shards": shards}


def _stamps(files: CheckpointFiles) -> list[tuple[int, ...]]:
    with suppress(OSError):
        stats = [os.stat(files.folder / shard) for shard in files.shards or ()] if files.folder else []
        return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]
    return []


def _find(files: CheckpointFiles) -> Finding | None:
    try:
        stored = read_scheme(files)
    except NoSchemeError:
        return None
    except (OSError, ValueError) as error:  # Reported if the scales are needed.
        finding = Finding(dtype=None, error=str(error))
        with suppress(OSError, ValueError):
            finding["dtype"] = stored_dtype(files)
        return finding
    layers = stored.fields.get("layers")
    fields: dict[str, Any] = stored.fields | {"layers": layers and [list(spec) for spec in layers]}
    return Finding(
        dtype=fields.get("dtype"), fields=fields, warning=stored.warning, is_declared=stored.declaration is not None
    )


def _find_for_unseen_model(model: PreTrainedModel) -> Finding | None:
    """Its name may lead to other files by now, so those count only if they have its weights."""
    name, revision = model.config.name_or_path, getattr(model.config, "_commit_hash", None)
    try:
        files = CheckpointFiles(name, revision=revision)
        if not files.pin_to_cached_commit():
            return None
    except ValueError:  # It came from no files.
        return None
    if (finding := _find(files)) is None or "error" in finding:
        return finding
    with suppress(OSError, ValueError, SafetensorError):
        if holds_weights_of(model, files):
            return finding
    declaration = loaded_declaration(model.config)
    return Finding(
        dtype=declaration.dtype if declaration else finding["dtype"],
        error="The weights there are not this model's, so neither are the scales. Import hf_quant_cache before "
        "you load the model, and it keeps track of them.",
        is_of_other_weights=True,
    )
