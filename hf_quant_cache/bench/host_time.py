"""What a layer's decode step costs the host, which bounds eager decoding on a GPU until the context is long.

Without a GPU the launches go to a driver that does nothing, and DynamicCache with SDPA runs on the CPU, on heads so
small that its time is all dispatch. Neither then pays for a launch, of which DynamicCache has more.
"""

import gc
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Cache, DynamicCache, LlamaConfig, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..cache import CompressedTensorsCache
from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..ops.first_use import BACKEND_VARIABLE
from .report import Row

LAYERS = 32
PROMPT, STEPS = 30, 64  # So each run takes one new page.
LLAMA_HEADS, TINY_HEADS = (8, 4, 128, torch.bfloat16), (1, 2, 8, torch.float32)


class _AttentionOnly(PreTrainedModel):
    """A model's calls to its cache and its attention function, and nothing else. Our hooks see it as any model."""

    _supports_sdpa = True

    def __init__(self, heads: int, group: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(LlamaConfig(num_hidden_layers=LAYERS))
        self.num_key_value_groups, self.is_causal, self.scaling = group, True, width**-0.5
        self.queries, self.states = (
            torch.randn(1, count, PROMPT, width, dtype=dtype, device=device) for count in (heads * group, heads)
        )
        self.query, self.state = self.queries[:, :, :1].clone(), self.states[:, :, :1].clone()

    def started(self, cache: Cache) -> Callable[[], None]:
        """A warm decode step after a prompt."""
        for layer in range(LAYERS):
            cache.update(self.states, self.states, layer)
        step = partial(self.__call__, self.query, self.state, past_key_values=cache)
        for _ in range(2):
            step()
        return step

    def forward(self, query: Tensor, state: Tensor, past_key_values: Cache) -> None:
        is_ours = isinstance(past_key_values, CompressedTensorsCache)  # The others should not pay for our hooks.
        for layer in range(LAYERS):
            keys, values = past_key_values.update(state, state, layer)
            attention = ALL_ATTENTION_FUNCTIONS.get_interface("sdpa", None) if is_ours else sdpa_attention_forward
            attention(self, query, keys, values, None, dropout=0.0, scaling=self.scaling)


def time_host(dtypes: Sequence[str], device: torch.device, rounds: int) -> list[Row]:
    """A row for DynamicCache, and two for each of `dtypes`: growing, and of fixed size."""
    if device.type == "cuda":
        return _measure(dtypes, device, rounds, _launches_on_gpu)
    # A process keeps the driver that it is given.
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", __name__, str(rounds), *dtypes]
    done = subprocess.run(command, env=environment | {BACKEND_VARIABLE: "triton"}, capture_output=True, text=True)
    if done.returncode:
        raise ValueError(f"The host's time could not be measured: {done.stderr.strip().rpartition(chr(10))[2]}")
    return json.loads(done.stdout.splitlines()[-1])


@torch.no_grad()
def _measure(
    dtypes: Sequence[str], device: torch.device, rounds: int, count_launches: Callable[[Callable[[], None]], int]
) -> list[Row]:
    model = _AttentionOnly(*LLAMA_HEADS, device)
    baseline = model if device.type == "cuda" else _AttentionOnly(*TINY_HEADS, device)
    contenders = {"dynamic": (baseline, partial(DynamicCache, config=model.config))}
    for dtype in dtypes:
        build = partial(CompressedTensorsCache, Config.dynamic(dtype, model.config))
        contenders |= {dtype: (model, build), f"{dtype}-fixed": (model, partial(build, 2 * STEPS))}
    launches = {name: count_launches(each.started(build())) for name, (each, build) in contenders.items()}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    gc.collect()
    for _ in range(rounds):
        for name, (each, build) in contenders.items():
            step = each.started(build())
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            start = time.perf_counter()
            for _ in range(STEPS):
                step()
            seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    return [
        {
            "cache": name,
            "driver": "real" if device.type == "cuda" else "idle",
            "host_us": median / (STEPS * LAYERS) * 1e6,
            "relative_time": median / medians["dynamic"],
            "launches": launches[name] / LAYERS,
        }
        for name, median in medians.items()
    ]


def _launches_on_gpu(step: Callable[[], None]) -> int:
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())


class _TorchLaunches(TorchDispatchMode):
    """Counts torch's operations that would be launches on a GPU."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not (func.is_view or "empty" in func.name())
        return func(*args, **(kwargs or {}))


def _main(rounds: str, *dtypes: str) -> None:
    from .absent_gpu import absent_gpu  # It needs Triton.

    def count_launches(step: Callable[[], None]) -> int:
        gpu.launches = 0
        with _TorchLaunches() as others:
            step()
        return gpu.launches + others.count

    torch.set_num_threads(1)
    with absent_gpu("sm_90") as gpu:
        print(json.dumps(_measure(dtypes, torch.device("cpu"), int(rounds), count_launches)))


if __name__ == "__main__":
    _main(*sys.argv[1:])
