"""The cache's configuration: frozen and JSON-safe, because `GenerationConfig` copies, hashes and prints it."""

import math
import operator
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from transformers import PreTrainedConfig

from .checkpoint import CheckpointFiles, read_scheme, write_checkpoint, write_scales
from .checkpoint.scale_files import LATER_FIELDS
from .formats import CODE_TYPES, DYNAMIC_TYPES, LAYER_TYPES, CodeType, Scheme, code_type_named
from .layer_specs import LayerSpec, layer_specs

if TYPE_CHECKING:
    from transformers import PreTrainedModel

BACKEND = "compressed-tensors"
DYNAMIC_FORMATS = (*DYNAMIC_TYPES, "int8/int4")  # What the commands offer.

_MIXED_SIDES = "Keys and values can differ only as integer formats with dynamic scales, such as int8 and int4."

PerLayer = tuple[tuple[float, ...], ...]
_PER_LAYER_FIELDS = ("key_scales", "value_scales", "key_zero_points", "value_zero_points")
Balance = tuple[PerLayer, ...]  # [layer][head][channel]
LayerDtypes = tuple[tuple[int, str], ...]


@dataclass(frozen=True)
class CompressedTensorsQuantizedCacheConfig:
    """How a `CompressedTensorsCache` quantizes. Build one with `from_pretrained` or `dynamic`.

    `key_scales[layer]` and `value_scales[layer]` hold one float per KV head, or one for all heads, or none for a
    layer that stores no keys. Both are None when each token and head gets a scale of its own.

    `key_balance[layer][head][channel]` and `value_balance` are factors that `calibrate(strategy="balanced")` learns.

    `scales_misfit` says why a checkpoint's scales do not cover what a cache receives. The cache then uses dynamic ones.
    """

    dtype: str
    key_scales: PerLayer | None = None
    value_scales: PerLayer | None = None
    key_zero_points: PerLayer | None = None
    value_zero_points: PerLayer | None = None
    layers: tuple[LayerSpec, ...] | None = None  # None: every layer is taken for full attention.
    value_dtype: str | None = None  # None: as the keys, which have `dtype`.
    layer_dtypes: LayerDtypes | None = None  # Given as a dict. A format is "int8", or "int8/int4" for keys and values.
    key_balance: Balance | None = None
    value_balance: Balance | None = None
    scales_misfit: str | None = None
    # Also from balancing: what rounding costs each layer, relative to the others. It changes no code.
    layer_sensitivity: tuple[float, ...] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if self.value_dtype is None and isinstance(self.dtype, str) and "/" in self.dtype:
            for name, side in zip(("dtype", "value_dtype"), self.dtype.split("/", 1), strict=True):
                object.__setattr__(self, name, side)
        code_type_named(self.dtype, DYNAMIC_TYPES if self.is_dynamic else CODE_TYPES)
        if self.value_dtype == self.dtype:
            object.__setattr__(self, "value_dtype", None)
        if self.value_dtype is not None:
            are_integers = all(code_type_named(name).is_integer for name in (self.dtype, self.value_dtype))
            if not are_integers or not self.is_dynamic:
                raise ValueError(_MIXED_SIDES)
        for name in _PER_LAYER_FIELDS:
            object.__setattr__(self, name, _as_per_layer(name, getattr(self, name)))
        object.__setattr__(self, "layers", _as_layer_specs(self.layers))
        if _layers_with_scales(self.key_scales) != _layers_with_scales(self.value_scales):
            raise ValueError("`key_scales` and `value_scales` must cover the same layers.")
        self._check_side("key", self.key_scales, self.key_zero_points)
        self._check_side("value", self.value_scales, self.value_zero_points)
        if self.layer_sensitivity is not None:
            [sensitivity] = _as_per_layer("layer_sensitivity", [self.layer_sensitivity]) or [()]
            if not all(0 <= cost < math.inf for cost in sensitivity):
                raise ValueError("`layer_sensitivity` must hold a finite number for each layer, none of them negative.")
            object.__setattr__(self, "layer_sensitivity", sensitivity)
        if self.layer_dtypes:
            if not self.is_dynamic:
                raise ValueError("`layer_dtypes` needs dynamic scales: static ones suit only their own dtype.")
            object.__setattr__(self, "layer_dtypes", _as_layer_dtypes(self.layer_dtypes, self.layers))
        else:
            object.__setattr__(self, "layer_dtypes", None)
        if self.key_balance is not None or self.value_balance is not None:
            for name in ("key_balance", "value_balance"):
                object.__setattr__(self, name, _as_balance(name, getattr(self, name)))
            self._check_balance()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # `generate` copies it at every call, and it may hold many numbers.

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
        cls,
        dtype: str = "int8",
        model_config: PreTrainedConfig | None = None,
        *,
        value_dtype: str | None = None,
        layer_dtypes: Mapping[int, str] | None = None,
    ) -> Self:
        """Scale each token and head by itself: no calibration, any model.

        `model_config` tells a cache that you build yourself which layers slide or are not attention layers.
        `generate` finds that out by itself. `value_dtype` gives the values another width, as "int8/int4" does.
        `layer_dtypes`, such as `{0: "int8", -1: "int8"}`, gives single layers another format. A negative index needs
        the model's depth. An index beyond the model, or of a layer that keeps no keys, raises.
        """
        layers = None if model_config is None else layer_specs(model_config)
        return cls(dtype, layers=layers, value_dtype=value_dtype, layer_dtypes=layer_dtypes)  # type: ignore[arg-type]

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
        settings = {"backend": BACKEND} | {field.name: _as_lists(getattr(self, field.name)) for field in fields(self)}
        # Left out when unused, so that older releases can read the rest.
        return {name: value for name, value in settings.items() if value is not None or name not in LATER_FIELDS}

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
        elif self.layer_dtypes or self.key_balance:
            raise ValueError(
                "Other engines cannot read a balanced config, or formats that differ by layer, so they do not go "
                "into a checkpoint. Save the config alone, without `model`."
            )
        elif isinstance(model, str | os.PathLike):
            write_checkpoint(self.to_dict(), CheckpointFiles(model, **hub_arguments), folder, overwrite)
        else:
            write_checkpoint(self.to_dict(), model, folder, overwrite)

    @property
    def is_dynamic(self) -> bool:
        return self.key_scales is None

    @property
    def _format(self) -> str:
        """As the commands name it: "int8", or "int8/int4" for keys and values that differ."""
        return self.dtype if self.value_dtype is None else f"{self.dtype}/{self.value_dtype}"

    def _code_types(self, layer: int) -> tuple[CodeType, CodeType]:
        """Of one layer's keys and values."""
        return _code_types_named(dict(self.layer_dtypes or ()).get(layer, self._format))

    @property
    def _has_exact_tokens(self) -> bool:
        """In any layer."""
        names = (self._format, *(name for _, name in self.layer_dtypes or ()))
        return self.is_dynamic and any(name.startswith("int") for name in names)

    @property
    def _named_layers(self) -> list[int]:
        """Those with a setting of their own, which is a mistake unless the model has them."""
        balanced = (layer for layer, heads in enumerate(self.key_balance or ()) if heads)
        return [*(layer for layer, _ in self.layer_dtypes or ()), *balanced]

    @classmethod
    def _coerce(cls, value: "Self | str | Mapping[str, Any]") -> Self:
        """The config for a cache, from any form in which one may be given. A format's name means dynamic scales."""
        if isinstance(value, str):
            return cls.dynamic(value)
        if isinstance(value, Mapping):
            value = cls.from_dict(value)
        if isinstance(value, cls):
            return cls(value.dtype, layers=value.layers) if value.scales_misfit else value
        raise ValueError(
            f'A cache config must be a {cls.__name__}, its dict, or a format\'s name such as "int4". '
            f"Got {type(value).__name__}."
        )

    def _schemes(self, layer: int) -> tuple[Scheme, Scheme]:
        """The schemes of one layer's keys and values."""
        code_type, value_type = self._code_types(layer)
        if self.key_balance is not None and self.value_balance is not None:
            if layer >= len(self.key_balance):
                raise ValueError(f"The cache config balances no layer {layer}: it was made for another model.")
            keys, values = self.key_balance[layer] or None, self.value_balance[layer] or None
            return Scheme(code_type, balance=keys), Scheme(value_type, balance=values)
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

    def _check_balance(self) -> None:
        keys, values = self.key_balance or (), self.value_balance or ()
        if [len(heads) for heads in keys] != [len(heads) for heads in values]:
            raise ValueError("`key_balance` and `value_balance` must cover the same layers and heads.")
        balanced = [layer for layer, heads in enumerate(keys) if heads]
        if not self.is_dynamic or not all(self._code_types(layer)[0].is_integer for layer in balanced):
            raise ValueError("Only integer formats with dynamic scales can be balanced.")
        attending = [
            layer for layer, spec in enumerate(self.layers or ()) if spec.has_attention and not spec.is_cross_attention
        ]
        if self.layers is not None and balanced != attending:
            raise ValueError(
                f"The cache config balances {len(balanced)} layers, but the model has {len(attending)} that attend, or "
                "has them elsewhere: it was made for another model."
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


def _code_types_named(name: str) -> tuple[CodeType, CodeType]:
    key_name, _, value_name = name.partition("/") if isinstance(name, str) else (name, "", "")
    keys, values = (code_type_named(each, LAYER_TYPES) for each in (key_name, value_name or key_name))
    if keys != values and not (keys.is_integer and values.is_integer):
        raise ValueError(_MIXED_SIDES)
    return keys, values


def _as_layer_dtypes(given: Any, layers: tuple[LayerSpec, ...] | None) -> LayerDtypes:
    """Sorted pairs. Once the model's layers are known, negative indices are counted from their end."""
    try:  # JSON turns a dict's keys into strings.
        pairs = [
            (int(index) if isinstance(index, str) else operator.index(index), name)
            for index, name in dict(given).items()
        ]
    except (TypeError, ValueError) as error:
        raise ValueError(f'`layer_dtypes` must map layer indices to formats, as in {{0: "int8"}}: {error}') from error
    formats: dict[int, str] = {}
    for index, name in pairs:
        _code_types_named(name)
        if layers is not None:
            if not -len(layers) <= index < len(layers):
                raise ValueError(f"`layer_dtypes` names layer {index}, but the model has {len(layers)} layers.")
            if not layers[index].has_attention:
                raise ValueError(f"`layer_dtypes` names layer {index}, which keeps no keys and values of its own.")
            index %= len(layers)
        if formats.setdefault(index, name) != name:
            raise ValueError(f"`layer_dtypes` gives layer {index} two formats: {formats[index]} and {name}.")
    return tuple(sorted(formats.items()))


def _as_balance(name: str, layers: Any) -> Balance:
    try:
        balance = tuple(tuple(tuple(map(float, head)) for head in heads) for heads in layers)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must hold one number for each layer, head and channel: {error}") from error
    for layer, heads in enumerate(balance):
        if len(set(map(len, heads))) > 1 or not all(1e-3 <= factor <= 1e3 for head in heads for factor in head):
            raise ValueError(f"`{name}[{layer}]` must hold heads of one width, with factors from 0.001 to 1,000.")
    return balance


def _as_layer_specs(rows: Any) -> tuple[LayerSpec, ...] | None:
    try:
        return None if rows is None else tuple(LayerSpec(*row) for row in rows)
    except TypeError as error:
        raise ValueError(f"`layers` must hold one [kind, window, states] per layer: {error}") from error


def _layers_with_scales(scales: PerLayer | None) -> list[bool] | None:
    return None if scales is None else [bool(row) for row in scales]


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, tuple) else value
