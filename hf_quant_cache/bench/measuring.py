"""Clocks and memory gauges."""

import itertools
import os
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch


class Timing(NamedTuple):
    """Milliseconds."""

    median: float
    lower_quartile: float
    upper_quartile: float


def interleaved(runs: Mapping[str, Callable[[], Any]], rounds: int, device: torch.device) -> dict[str, Timing]:
    """Time each of `runs` once a round, so that a machine's drift hits them alike. Warm them up first."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            _wait_for(device)
            start = time.perf_counter()
            run()
            _wait_for(device)
            samples[name].append((time.perf_counter() - start) * 1000)
    return {name: _summary(times) for name, times in samples.items()}


def per_call(runs: Mapping[str, Callable[[], Any]], calls: int, rounds: int, device: torch.device) -> dict[str, Timing]:
    """`interleaved` and `graphed`, for runs that each make as many `calls`."""
    timings = interleaved({name: graphed(run, device) for name, run in runs.items()}, rounds, device)
    return {name: Timing(*(milliseconds / calls for milliseconds in timing)) for name, timing in timings.items()}


def beside_first(timings: Mapping[str, Timing]) -> dict[str, dict[str, Any]]:
    """Each as two columns of a table."""
    first = next(iter(timings.values()), None)
    return {
        name: {"ms": timing._asdict(), "relative_time": first and timing.median / first.median}
        for name, timing in timings.items()
    }


def graphed(run: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """On a GPU, `run` as a CUDA graph, which leaves Python's time out. Elsewhere `run` itself. Either is warm."""
    run()
    if device.type != "cuda":
        return run
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    graph.replay()
    return lambda keep_alive=run: graph.replay()  # type: ignore[misc]


def allocations(run: Callable[[], Any], device: torch.device) -> tuple[int, int]:
    """The bytes of tensors that `run` leaves allocated, and the most that it had at once."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        run()
        return torch.cuda.memory_allocated(device) - before, torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Else it announces every start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    levels = list(itertools.accumulate(changes, initial=0))
    return levels[-1], max(levels)


def _wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _summary(times: list[float]) -> Timing:
    lower, median, upper = statistics.quantiles(times, method="inclusive") if len(times) > 1 else times * 3
    return Timing(median, lower, upper)
