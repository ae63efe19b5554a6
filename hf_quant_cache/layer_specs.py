"""What a model's config tells of its layers and its context, before a cache sees any states."""

from typing import NamedTuple

from transformers import PreTrainedConfig
from transformers.cache_utils import DYNAMIC_LAYER_TYPE_MAPPING, CacheLayerMixin

from ._compat import HAS_INDEXED_LAYERS, layer_types_and_kwargs

_WINDOWED_KINDS = {"sliding_attention", "chunked_attention", "hybrid_sliding"}
_HYBRID_KINDS = {"hybrid", "hybrid_sliding"}
_STRETCHING_ROPES = ("yarn", "linear", "dynamic")  # The other kinds' configs give the stretched length themselves.
_ATTENTION_KINDS = {"full_attention", "cross_attention"} | _WINDOWED_KINDS | _HYBRID_KINDS


class LayerSpec(NamedTuple):
    kind: str = "full_attention"  # One of transformers' `layer_types`, or "cross_attention".
    window: int | None = None
    states: int = 1  # How many convolution and recurrent states a linear-attention layer keeps.

    @property
    def has_attention(self) -> bool:
        return self.kind in _ATTENTION_KINDS or self.is_indexed

    @property
    def is_cross_attention(self) -> bool:
        """Whether the layer holds an image's states, whose number has nothing to do with the text's length."""
        return self.kind == "cross_attention"

    @property
    def is_indexed(self) -> bool:
        """Whether the layer keeps the index of sparse attention beside its keys and values."""
        return HAS_INDEXED_LAYERS and self.kind == "indexed_attention"

    @property
    def is_hybrid(self) -> bool:
        """Whether the layer keeps linear-attention states beside its keys and values."""
        return self.kind in _HYBRID_KINDS

    @property
    def has_keys_of_its_own_kind(self) -> bool:
        """Whether transformers stores the layer's keys and values in a way that we do not."""
        return not self.has_attention and issubclass(DYNAMIC_LAYER_TYPE_MAPPING.get(self.kind, object), CacheLayerMixin)

    def stock_layer_class(self) -> type:
        """transformers' own class, for a layer that has no keys and values to quantize."""
        if self.kind not in DYNAMIC_LAYER_TYPE_MAPPING or self.has_keys_of_its_own_kind:
            raise ValueError(
                f"CompressedTensorsCache cannot store layers of type {self.kind!r}. "
                "Use transformers' default cache for this model."
            )
        return DYNAMIC_LAYER_TYPE_MAPPING[self.kind]


def context_length(model_config: PreTrainedConfig) -> int | None:
    """How many tokens the model takes, if it says. Model cards add RoPE scaling and leave the positions as they are."""
    config = model_config.get_text_config(decoder=True)
    positions = getattr(config, "max_position_embeddings", None)
    if not positions or positions < 0:
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    # Where it differs by layer type, as in Gemma 3, the positions have a linear factor in them already.
    rope, unscaled = (rope["full_attention"] or {}, 0) if "full_attention" in rope else (rope, positions)
    if rope.get("rope_type") not in _STRETCHING_ROPES:
        return positions
    return max(positions, int((rope.get("original_max_position_embeddings") or unscaled) * (rope.get("factor") or 1)))


def layer_specs(model_config: PreTrainedConfig) -> tuple[LayerSpec, ...]:
    crossing = getattr(model_config.get_text_config(decoder=True), "cross_attention_layers", None) or ()
    return tuple(
        LayerSpec(
            "cross_attention" if index in crossing else kind,
            kwargs["sliding_window"] if kind in _WINDOWED_KINDS else None,
            kwargs.get("number_of_states", 1),
        )
        for index, (kind, kwargs) in enumerate(layer_types_and_kwargs(model_config))
    )
