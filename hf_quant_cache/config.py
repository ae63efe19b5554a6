"""The cache's configuration: frozen and JSON-safe, because `GenerationConfig` copies, hashes and prints it."""

import math
import os
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from transformers import PreTrainedConfig

from .checkpoint import CheckpointFiles, protect_source, read_scheme, write_checkpoint, write_scales
from .formats import CODE_TYPES, CodeType, Scheme, code_type_named
from .layer_specs import LayerSpec, layer_specs

if TYPE_CHECKING:
    from transformers import PreTrainedModel

BACKEND = "compressed-tensors"
DYNAMIC_FORMATS = (*CODE_TYPES, "int8/int4")  # What the commands offer.

PerLayer = tuple[tuple[float, ...], ...]
_PER_LAYER_FIELDS = ("key_scales", "value_scales", "key_zero_points", "value_zero_points")


@dataclass(frozen=True)
class CompressedTensorsQuantizedCacheConfig:
    """How a `CompressedTensorsCache` quantizes. Build one with `from_pretrained` or `dynamic`.

    `key_scales[layer]` and `value_scales[layer]` hold one float per KV head, or one for all heads, or none for a
    layer that stores no keys. Both are None when each token and head gets a scale of its own.
    """

    dtype: str
    key_scales: PerLayer | None = None
    value_scales: PerLayer | None = None
    key_zero_points: PerLayer | None = None
    value_zero_points: PerLayer | None = None
    layers: tuple[LayerSpec, ...] | None = None  # None: every layer is taken for full attention.
    value_dtype: str | None = None  # None: as the keys, which have `dtype`.

    def __post_init__(self) -> None:
        code_type_named(self.dtype)
        if self.value_dtype == self.dtype:
            object.__setattr__(self, "value_dtype", None)
        if self.value_dtype is not None:
            are_integers = all(code_type_named(name).is_integer for name in (self.dtype, self.value_dtype))
            if not are_integers or not self.is_dynamic:
                raise ValueError("Keys and values can differ only as int8 and int4, with dynamic scales.")
        for name in _PER_LAYER_FIELDS:
            object.__setattr__(self, name, _as_per_layer(name, getattr(self, name)))
        object.__setattr__(self, "layers", _as_layer_specs(self.layers))
        if _layers_with_scales(self.key_scales) != _layers_with_scales(self.value_scales):
            raise ValueError("`key_scales` and `value_scales` must cover the same layers.")
        self._check_side("key", self.key_scales, self.key_zero_points)
        self._check_side("value", self.value_scales, self.value_zero_points)

    @classmethod
    def from_pretrained(
        cls, name_or_path: str | os.PathLike[str], *, trust_remote_code: bool = False, **hub_arguments: Any
    ) -> Self:
        """Read the KV scheme and scales of a checkpoint, in a folder or on the hub, without loading its weights.

        `hub_arguments` are `revision`, `token`, `subfolder`, `local_files_only`, `cache_dir` and `force_download`.
        Raises `ValueError` if there is no scheme, if this cache cannot honour it, or if a scale is unusable.
        """
        stored = read_scheme(CheckpointFiles(name_or_path, **hub_arguments), trust_remote_code)
        config = cls.from_dict(stored.fields)
        if stored.warning:
            warnings.warn(stored.warning, stacklevel=2)
        return config

    @classmethod
    def dynamic(
        cls, dtype: str = "int8", model_config: PreTrainedConfig | None = None, *, value_dtype: str | None = None
    ) -> Self:
        """Scale each token and head by itself: no calibration, any model.

        `model_config` tells a cache that you build yourself which layers slide or are not attention layers.
        `generate` finds that out by itself. `value_dtype` gives the values another width than the keys.
        """
        return cls(dtype, layers=None if model_config is None else layer_specs(model_config), value_dtype=value_dtype)

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`."""
        valid = ["backend", *(field.name for field in fields(cls))]
        if unknown := [key for key in settings if key not in valid]:
            raise ValueError(f"Unknown cache config keys {unknown}. The valid keys are: {', '.join(valid)}.")
        if settings.get("backend", BACKEND) != BACKEND or "dtype" not in settings:
            raise ValueError(f"A cache config needs a `dtype`, and its `backend` must be {BACKEND!r}.")
        return cls(**{key: value for key, value in settings.items() if key != "backend"})

    def to_dict(self) -> dict[str, Any]:
        """Plain data that `generate` accepts as its `cache_config`."""
        return {"backend": BACKEND} | {field.name: _as_lists(getattr(self, field.name)) for field in fields(self)}

    def save_pretrained(
        self,
        folder: str | os.PathLike[str],
        model: "str | os.PathLike[str] | PreTrainedModel | None" = None,
        *,
        overwrite: bool = False,
        **hub_arguments: Any,
    ) -> None:
        """Write the scales alone, as `kv_cache_config.json`, or a whole compressed-tensors checkpoint of `model`.

        `model` is a hub id or a folder, whose weights and tokenizer are copied as they are, or a loaded model.
        `from_pretrained` reads either output. `hub_arguments` are the same as there.
        """
        folder = Path(folder).expanduser()
        if model is None:
            write_scales(self.to_dict(), folder, overwrite)
        elif isinstance(model, str | os.PathLike):
            write_checkpoint(self.to_dict(), CheckpointFiles(model, **hub_arguments), folder, overwrite)
        else:
            if os.path.isdir(model.name_or_path):
                protect_source(Path(model.name_or_path), folder)
            with tempfile.TemporaryDirectory() as saved:
                model.save_pretrained(saved)
                write_checkpoint(self.to_dict(), CheckpointFiles(saved), folder, overwrite)

    @property
    def is_dynamic(self) -> bool:
        return self.key_scales is None

    @property
    def _format(self) -> str:
        """As the commands name it: "int8", or "int8/int4" for keys and values that differ."""
        return self.dtype if self.value_dtype is None else f"{self.dtype}/{self.value_dtype}"

    @property
    def _code_types(self) -> tuple[CodeType, CodeType]:
        """Of the keys and of the values."""
        return code_type_named(self.dtype), code_type_named(self.value_dtype or self.dtype)

    @property
    def _has_exact_tokens(self) -> bool:
        return self.is_dynamic and code_type_named(self.dtype).is_integer

    @classmethod
    def _dynamic_format(cls, name: str, model_config: PreTrainedConfig | None = None) -> Self:
        dtype, _, value_dtype = name.partition("/")
        return cls.dynamic(dtype, model_config, value_dtype=value_dtype or None)

    def _schemes(self, layer: int) -> tuple[Scheme, Scheme]:
        """The schemes of one layer's keys and values."""
        code_type, value_type = self._code_types
        if self.key_scales is None or self.value_scales is None:
            return Scheme(code_type), Scheme(value_type)
        if layer >= len(self.key_scales) or not self.key_scales[layer]:
            raise ValueError(
                f"The cache config has no scales for layer {layer}: it was made for another model. "
                "Load this model's own scales, or use `CompressedTensorsQuantizedCacheConfig.dynamic()`."
            )
        key_zeros, value_zeros = (
            rows[layer] if rows else None for rows in (self.key_zero_points, self.value_zero_points)
        )
        return Scheme(code_type, self.key_scales[layer], key_zeros), Scheme(
            code_type, self.value_scales[layer], value_zeros
        )

    def _check_side(self, side: str, scales: PerLayer | None, zero_points: PerLayer | None) -> None:
        for layer, row in enumerate(scales or ()):
            if not all(0 < scale < math.inf for scale in row):
                raise ValueError(f"`{side}_scales[{layer}]` must be positive and finite, got {row}.")
        if zero_points is None:
            return
        if scales is None or [len(row) for row in zero_points] != [len(row) for row in scales]:
            raise ValueError(f"`{side}_zero_points` must have one entry for each of `{side}_scales`.")
        code_type = code_type_named(self.dtype)
        for layer, row in enumerate(zero_points):
            if not all(code_type.lowest <= zero <= code_type.highest for zero in row):
                raise ValueError(f"`{side}_zero_points[{layer}]` must lie within {self.dtype}'s range, got {row}.")


def _as_per_layer(name: str, rows: Any) -> PerLayer | None:
    try:
        return None if rows is None else tuple(tuple(float(number) for number in row) for row in rows)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must hold one list of numbers per layer: {error}") from error


def _as_layer_specs(rows: Any) -> tuple[LayerSpec, ...] | None:
    try:
        return None if rows is None else tuple(LayerSpec(*row) for row in rows)
    except TypeError as error:
        raise ValueError(f"`layers` must hold one [kind, window, states] per layer: {error}") from error


def _layers_with_scales(scales: PerLayer | None) -> list[bool] | None:
    return None if scales is None else [bool(row) for row in scales]


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, tuple) else value
