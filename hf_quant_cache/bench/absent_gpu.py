"""A driver for Triton whose launches do nothing. All before them is real: specialising, compiling and planning."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.cache import get_cache_manager

from ..ops.first_use import BACKEND_VARIABLE

# Each with the multiprocessors of a typical card, and the KiB of shared memory that one program may use.
TARGETS = {
    "sm_75": (GPUTarget("cuda", 75, 32), 40, 64),
    "sm_80": (GPUTarget("cuda", 80, 32), 108, 163),
    "sm_86": (GPUTarget("cuda", 86, 32), 82, 99),
    "sm_89": (GPUTarget("cuda", 89, 32), 128, 99),
    "sm_90": (GPUTarget("cuda", 90, 32), 132, 227),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 304, 64),
    "gfx90a": (GPUTarget("hip", "gfx90a", 64), 104, 64),
    "gfx1100": (GPUTarget("hip", "gfx1100", 32), 48, 64),
}


class Binary(NamedTuple):
    code: bytes
    text: str  # AMD's assembly, or NVIDIA's table of resources.
    registers: int
    spills: int


class Launch(NamedTuple):
    binary: Binary
    metadata: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]


class AbsentGpu:
    def __init__(self, target: str) -> None:
        self._target, self._multiprocessors, self._shared_kib = TARGETS[target]
        self.utils, self.launches = self, 0

    @property
    def last_launch(self) -> Launch:
        metadata, call = self._last  # A call is the grid, the stream, the function, metadata, hooks and the arguments.
        return Launch(call[4], metadata, call[:3], call[9:])

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return self._target

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": self._shared_kib << 10, "multiprocessor_count": self._multiprocessors}

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        def launch(*call: Any) -> None:
            self.launches, self._last = self.launches + 1, (metadata, call)

        self._hash = metadata.hash  # Triton loads this kernel next.
        return launch

    def load_binary(self, name: str, code: bytes, shared: int, device: int) -> tuple[Any, ...]:
        if self._target.backend == "hip":
            text = Path(get_cache_manager(self._hash).get_file(f"{name}.amdgcn")).read_text()
            patterns = r"\.vgpr_count:\s+(\d+)", r"\.vgpr_spill_count:\s+(\d+)"
        else:
            text, patterns = cuobjdump("-res-usage", code), (r"REG:(\d+)", r"STACK:(\d+)")
        registers, spills = (int(re.findall(pattern, text)[0]) for pattern in patterns)
        return _Module(), Binary(code, text, registers, spills), registers, spills, 1024

    def unload_module(self, module: Any) -> None:
        pass


class _Module:
    pass


@contextmanager
def absent_gpu(target: str) -> Iterator[AbsentGpu]:
    """Within it, the Triton backend takes CPU tensors and computes nothing. Use one target in a process."""
    if triton.knobs.runtime.interpret:
        raise ValueError("Unset TRITON_INTERPRET: the interpreter compiles nothing.")
    gpu = AbsentGpu(target)
    driver.set_active(gpu)
    with patch.dict(os.environ, {BACKEND_VARIABLE: "triton"}):  # Or the kernels would fail their check.
        yield gpu


def cuobjdump(flag: str, cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout
