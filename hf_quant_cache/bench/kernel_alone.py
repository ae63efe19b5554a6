"""One layer's decode attention, beside SDPA at its fastest and the memory's own speed."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .. import ops
from ..formats import STORED_TYPES, Scheme
from ..ops.allocation import empty_exact
from ..storage import PAGE_TOKENS
from .measuring import graphed, interleaved

# Each run walks this many bytes of codes in separate layers, as a model does, so that no processor cache holds them.
COLD_BYTES = 256 << 20
MAX_LAYERS = 128
_FORMATS = ("int8", "fp8", "int4", "int3", "int2")


class Shape(NamedTuple):
    batch: int
    kv_heads: int
    group: int
    width: int
    tokens: int


class _Layers(NamedTuple):
    attend: Callable[[int], Any]  # Both take the layer's index.
    append: Callable[[int], Any]
    bytes_read: int  # Per layer.


@torch.no_grad()
def copy_bandwidth(device: torch.device, rounds: int, size: int = 1 << 30) -> float:
    """GB/s, read plus written: the faster of a plain copy and an element-wise kernel."""
    source = torch.randn(size // 4, device=device)
    target = torch.empty_like(source)
    copies = {"copy": lambda: target.copy_(source), "negate": lambda: torch.neg(source, out=target)}
    runs = {name: lambda copy=copy: [copy() for _ in range(8)] for name, copy in copies.items()}
    interleaved(runs, 1, device)
    return 8 * 2 * size / min(timing.median for timing in interleaved(runs, rounds, device).values()) / 1e6


@torch.no_grad()
def time_kernels(
    shape: Shape, dtype: torch.dtype, device: torch.device, rounds: int, cold_bytes: int = COLD_BYTES
) -> Iterator[dict[str, Any]]:
    """A row for each kernel: attention alone, beside a pass that only reads, and with storing the new token."""
    batch, kv_heads, group, width, tokens = shape
    layers = min(math.ceil(cold_bytes / (2 * batch * kv_heads * tokens * width)), MAX_LAYERS)
    # A graph's launch is timed too, so it should be a small part of the whole.
    repeats = 8 if device.type == "cuda" else 1
    states = torch.randn(2, batch, kv_heads, tokens, width, dtype=dtype, device=device)
    query = torch.randn(batch, kv_heads * group, 1, width, dtype=dtype, device=device)
    kernels = {code: quantized_layers(code, states, query, layers) for code in _FORMATS}
    kernels["int8, pages of 16"] = quantized_layers("int8", states, query, layers, 16, is_shuffled=True)
    kernels |= _sdpa_forms(states, query, layers)

    def over_layers(*calls: Callable[[int], Any]) -> Callable[[], Any]:
        def run() -> None:
            for layer in list(range(layers)) * repeats:
                for call in calls:
                    call(layer)

        return graphed(run, device)

    runs = {name: over_layers(kernel.attend) for name, kernel in kernels.items()}
    runs |= {f"{name} step": over_layers(kernel.append, kernel.attend) for name, kernel in kernels.items()}
    memory = torch.randn(layers, kernels["int8"].bytes_read // 4, device=device)
    # Which of torch's reductions comes closest to the memory's speed depends on the machine.
    passes = {
        "sum": lambda layer: memory[layer].sum(),
        "max": lambda layer: memory[layer].amax(),
        "dot": lambda layer: memory[layer].dot(memory[layer]),
    }
    runs |= {name: over_layers(read) for name, read in passes.items()}
    timings = {name: timing.per(layers * repeats) for name, timing in interleaved(runs, rounds, device).items()}
    read_gb_per_s = memory[0].nbytes / min(timings[name].median for name in passes) / 1e6
    best_sdpa = min((name for name in kernels if name.startswith("sdpa")), key=lambda name: timings[name].median)
    for name, kernel in kernels.items():
        if name == best_sdpa or not name.startswith("sdpa"):
            gb_per_s = kernel.bytes_read / timings[name].median / 1e6
            yield shape._asdict() | {
                "kernel": name,
                "ms": timings[name]._asdict(),
                "speed_over_sdpa": timings[best_sdpa].median / timings[name].median,
                "speed_over_int8": timings["int8"].median / timings[name].median,
                "gb_per_s": gb_per_s,
                "share_of_read": gb_per_s / read_gb_per_s,
                "ms_with_append": timings[f"{name} step"]._asdict(),
            }


def quantized_layers(
    code: str, states: Tensor, query: Tensor, layers: int, page_tokens: int = PAGE_TOKENS, is_shuffled: bool = False
) -> _Layers:
    _, batch, heads, tokens, width = states.shape
    scheme, pages = Scheme(STORED_TYPES[code]), batch * -(-tokens // page_tokens)
    table = (torch.randperm if is_shuffled else torch.arange)(pages, dtype=torch.int32, device=states.device)
    store = ops.allocate((scheme, scheme), states[0], states[1], pages, page_tokens, centred=True)
    exact = empty_exact(store.layout, table.new_tensor([[0, 0, row, row] for row in range(batch)]))
    context, scoring = ops.Context(table.view(batch, -1), tokens, tokens, 0, tokens, exact), ops.Scoring(width**-0.5)
    ops.write(store, context, states[0], states[1])
    stores = [store._replace(pages=store.pages.clone()) for _ in range(layers)]
    keys, values = states[:, :, :, -1:].clone()
    return _Layers(
        lambda layer: ops.attend(stores[layer], context, query, scoring),
        lambda layer: ops.write(stores[layer], context, keys, values),
        2 * batch * heads * tokens * scheme.code_type.token_bytes(width, is_dynamic=True),
    )


def _sdpa_forms(states: Tensor, query: Tensor, layers: int) -> dict[str, _Layers]:
    """Every dtype, backend and layout of the queries that may be the fastest on this device."""
    is_gpu = states.device.type == "cuda"
    backends = [SDPBackend.FLASH_ATTENTION]
    if is_gpu and not torch.version.hip and torch.cuda.get_device_capability(states.device) >= (9, 0):
        backends.append(SDPBackend.CUDNN_ATTENTION)
    forms = {}
    for dtype in [torch.bfloat16] if is_gpu else [torch.float32, torch.bfloat16]:
        caches = [states.to(dtype, copy=True) for _ in range(layers)]
        packed = query.view(len(query), states.shape[2], -1, query.shape[3])
        for backend in backends:
            for layout, rows in (("packed", packed), ("grouped", query)):
                name = f"sdpa {str(dtype).removeprefix('torch.')} {backend.name.split('_')[0].lower()} {layout}"
                forms[name] = _sdpa(caches, rows.to(dtype), backend)
    return forms


def _sdpa(caches: list[Tensor], query: Tensor, backend: SDPBackend) -> _Layers:
    newest = caches[0][:, :, :, -1].clone()

    def attend(layer: int) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(query, caches[layer][0], caches[layer][1], enable_gqa=True)

    # Keys and values in one launch, which is the best that an unquantized cache can do.
    return _Layers(attend, lambda layer: caches[layer][:, :, :, -1].copy_(newest), caches[0].nbytes)
