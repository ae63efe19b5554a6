"""A benchmark's results as tables and a plot."""

import json
import platform
import re
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

Row = dict[str, Any]


def _timing(ms: dict[str, float]) -> str:
    return f"{ms['median']:.4g} ({ms['lower_quartile']:.4g} to {ms['upper_quartile']:.4g})"


# A row's key: its heading, and how to print it. Other keys are their own heading.
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "ms": ("ms (quartiles)", _timing),
    "ms_with_append": ("ms with append", _timing),
    "relative_time": ("time / first", "{:.2f}".format),
    "speed_over_sdpa": ("speed / SDPA", "{:.2f}".format),
    "speed_over_int8": ("speed / int8", "{:.2f}".format),
    "share_of_read": ("GB/s / plain read", "{:.2f}".format),
    "relative_speed": ("speed / first", "{:.2f}".format),
    "speed_over_afterwards": ("speed / afterwards", "{:.2f}".format),
    "relative_tokens": ("tokens / first", "{:.2f}".format),
    "tokens_per_s": ("output tokens/s", "{:.2f}".format),
    "first_ms": ("first turn ms", "{:.0f}".format),
    "later_ms": ("later turns ms", "{:.0f}".format),
    "later_over_first": ("later / first", "{:.3f}".format),
    "restarted_over_first": ("after a restart / first", "{:.3f}".format),
    "context_ms": ("context ms", "{:.1f}".format),
    "host_us": ("host µs per layer", "{:.1f}".format),
    "gb_per_s": ("GB/s", "{:.1f}".format),
    "cache_bytes": ("cache MiB", lambda size: f"{size / 2**20:.1f}"),
    "peak_bytes": ("peak MiB", lambda size: f"{size / 2**20:.1f}"),
}


def table(rows: Sequence[Row]) -> str:
    columns = {key: _COLUMNS.get(key, (key, str)) for key in rows[0]}
    lines = [[heading for heading, _ in columns.values()]]
    lines += [["-" if row[key] is None else show(row[key]) for key, (_, show) in columns.items()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def environment(device: torch.device) -> Row:
    cpu_info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else []
    packages = ("torch", "transformers", "triton")
    return {
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "cpu": names[0] if names else platform.machine(),
        "threads": torch.get_num_threads(),
    } | {package: next((found.version for found in metadata.distributions(name=package)), None) for package in packages}


def holds_results(file: Path) -> bool:
    """Whether an earlier benchmark wrote this file."""
    try:
        return (
            file.stat().st_size < 2**24
            and {"cpu", "torch", "rounds"} <= json.loads(file.read_bytes())["environment"].keys()
        )
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
        return False


def plot_steps(rows: Sequence[Row], title: str, file: Path) -> None:
    """Step time against context, a panel for each batch size and step length."""
    from matplotlib.figure import Figure

    panels = list(dict.fromkeys((row["batch"], row["step"]) for row in rows))
    figure = Figure(figsize=(1 + 5.5 * len(panels), 4), layout="constrained")
    figure.suptitle(title, parse_math=False, fontsize="medium")
    for axes, (batch, step) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        chosen = sorted(
            (row for row in rows if (row["batch"], row["step"]) == (batch, step)), key=lambda row: row["context"]
        )
        for name in dict.fromkeys(row["cache"] for row in chosen):
            contexts, times = zip(*((row["context"], row["ms"]) for row in chosen if row["cache"] == name), strict=True)
            axes.plot(contexts, [ms["median"] for ms in times], marker="o", label=name)
            quartiles = ([ms[key] for ms in times] for key in ("lower_quartile", "upper_quartile"))
            axes.fill_between(contexts, *quartiles, alpha=0.2)
        axes.set(xlabel=f"context tokens, batch {batch}", ylabel=f"ms per step of {step}", ylim=(0, None))
        axes.legend(frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=110)
