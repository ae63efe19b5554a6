"""The calls that lead to each of the Triton kernels' main variants, on one layer of a real model's shape."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .. import ops
from ..formats import STORED_TYPES
from ..ops.self_check import empty_sequences, sample_layout

CASE_FORM = "DTYPE[/dynamic|static[/WIDTH]][:OPERATION,...]"
_USUAL_OPERATIONS = "write,scatter,read,decode,prefill"


def parse_case(case: str) -> list[tuple[str, str]]:
    """Pairs of a layer and an operation."""
    layer, _, names = case.partition(":")
    return [(layer, name) for name in (names or _USUAL_OPERATIONS).split(",")]


def operations(layer: str, device: torch.device, is_toy: bool = False) -> dict[str, Callable[[], Any]]:
    """Calls on 32,768 tokens, whose contents are arbitrary.

    The heads are Llama-3.1-8B's. A width such as `512+64` is a latent, which DeepSeek V3's 128 heads share.
    """
    code, scales, width = (*layer.split("/"), *("dynamic", "128")[layer.count("/") :])
    widths = [int(part) for part in width.split("+")]
    tokens, steps, is_latent = *((128, 17) if is_toy else (32768, 512)), len(widths) > 1
    heads, query_heads = (1, 2) if is_toy else (1, 128) if is_latent else (8, 32)
    layout = partial(sample_layout, STORED_TYPES[code], scales == "dynamic", heads, widths[0], value_width=widths[-1])
    empty = partial(torch.empty, dtype=torch.bfloat16, device=device)
    query = empty(1, query_heads, steps, sum(widths))
    states = empty(1, heads, steps, widths[0]), empty(1, heads, steps, widths[-1])
    (pool, _), (store, context) = (
        empty_sequences(layout(is_centred), "triton", device, tokens) for is_centred in (False, True)
    )
    context, lengths = context._replace(length=tokens - steps), torch.full((1,), tokens, device=device)
    attend, causal = partial(ops.attend, store, context), ops.Scoring(0.1, causal_window=tokens, is_latent=is_latent)
    new, row = (states[0][:, :, :1], states[1][:, :, :1]), query[:, :, :1]
    masked = causal._replace(mask=empty(1, 1, 1, tokens, dtype=torch.bool))
    options = ops.Scoring(0.1, 50.0, empty(query_heads), empty(1, 1, steps, tokens), 1000, is_latent)
    slots = torch.arange(steps, device=device)
    return {
        "write": partial(ops.write, store, context, *states),
        "scatter": partial(ops.scatter, pool, slots, *(side[0].transpose(0, 1) for side in states)),
        "read": partial(ops.read, store, context),
        "decode": partial(attend, row, causal, new),
        "decode+mask": partial(attend, row, masked, new),
        "decode+compiled": partial(ops.attend, store, context._replace(length=lengths[0]), row, masked),
        "decode+served": partial(ops.attend, store, context._replace(length=lengths), row, causal, new),
        "decode+chosen": partial(attend, row, causal._replace(chosen=empty(1, 1, 1, tokens // 16, dtype=torch.int32))),
        "decode+options": partial(attend, query[:, :, :4], options._replace(mask=empty(1, 1, 4, tokens))),
        "prefill": partial(attend, query, causal, own=states),
        "prefill+mask": partial(
            attend, query, causal._replace(mask=empty(1, 1, steps, tokens, dtype=torch.bool)), own=states
        ),
        "prefill+options": partial(attend, query, options, own=states),
    }
