"""What a model's cache will take, from its config alone."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from accelerate.utils import convert_file_size_to_int

from ..checkpoint.geometry import LayerShape
from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..layer_specs import LayerSpec
from ..ops.layout import Layout, SideFormat, layout_of
from ..storage import PAGE_TOKENS, Policy
from ..storage.budget import Holding
from ..storage.policy import pages_for
from . import latents


class Outline(NamedTuple):
    """One layer that stores keys and values."""

    layer: int
    policy: Policy
    layout: Layout
    float_values: int  # Of one token, in an unquantized cache.

    def pages(self, tokens: int, is_cut: bool = False) -> int:
        """Of one sequence. Amid a prompt that is cut into steps, a sliding layer holds two windows."""
        if self.policy.limit is not None:
            return self.policy.fixed_pages
        held = pages_for(tokens) - self.policy.first_kept((pages_for(tokens) - 1) * PAGE_TOKENS) // PAGE_TOKENS
        return min(pages_for(tokens), 2 * held + 1) if is_cut else held

    def holding(self, batch: int, tokens: int, copies: int = 1, is_cut: bool = False) -> Holding:
        """`copies` of each prompt share all its pages but the last."""
        pages = self.pages(tokens, is_cut)
        return Holding(
            (self.layer, False),
            self.layout,
            batch * (pages * copies if self.policy.limit else pages + copies - 1),
            batch * copies,
        )


def outlines(
    config: Config, shapes: Sequence[LayerShape | None], dtype: torch.dtype, max_cache_len: int | None = None
) -> list[Outline]:
    """Cross-attention is left out: its size is the image's or the source's."""
    specs = config.layers or [LayerSpec()] * len(shapes)
    return [
        Outline(
            index,
            Policy(spec.window, max_cache_len),
            _layout(config, index, shape, dtype),
            shape.heads * sum(shape[1:]),
        )
        for index, (spec, shape) in enumerate(zip(specs, shapes, strict=False))
        if shape is not None and not spec.is_cross_attention
    ]


def size_in_bytes(name: str, size: object) -> int:
    """As transformers reads `max_memory`."""
    try:
        if isinstance(size, bool) or not isinstance(size, int | str):
            raise ValueError
        return convert_file_size_to_int(int(size) if isinstance(size, str) and size.strip().isdecimal() else size)
    except (ValueError, OverflowError):
        raise ValueError(
            f'{name} must be a number of bytes, or a size such as "2GiB" or "500MB", got {size!r}.'
        ) from None


def _layout(config: Config, index: int, shape: LayerShape, dtype: torch.dtype) -> Layout:
    heads, *widths = latents.stored_shape(*shape)
    schemes = config._schemes(index)
    sides = [
        SideFormat(scheme.code_type, width, scheme.rotation(width), scheme.scales is None, scheme.balance is not None)
        for scheme, width in zip(schemes, widths, strict=True)
    ]
    centre_dtype = torch.int8 if all(scheme.is_dynamic_integer for scheme in schemes) else None
    return layout_of(sides[0], sides[1], heads, PAGE_TOKENS, dtype, centre_dtype)
