"""Times attention's tilings on this GPU, and prints the best as entries for `TUNED` in `ops/triton/plans.py`.

python -m hf_quant_cache.bench.launch_plans int8 fp8 int4 --json plans.json
"""

import argparse
import json
import os
from collections.abc import Iterator
from itertools import product
from operator import itemgetter
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import torch

from ..formats import CODE_TYPES
from ..ops import plan
from ..ops.first_use import BACKEND_VARIABLE
from ..ops.self_check import DECODE_HISTORY, Trial
from ..ops.triton import attending, plans
from ..ops.triton.device import describe
from ..ops.triton.plans import Tiling
from ..ops.triton.scratch import scratch_of
from .gpu_steps import LLAMA, TOY, Sizes
from .isolation import faults_of
from .measuring import graphed, interleaved
from .report import Row

# Rows, block, warps, stages and the fewest blocks in a split.
DECODE = [Tiling(8, 64, *rest) for rest in product((2, 4), (2, 3, 4), (2,))]
DECODE += [Tiling(8, 32, 2, 4, 4), Tiling(8, 32, 1, 3, 4), Tiling(8, 64, 2, 3, 1), Tiling(8, 64, 4, 3, 1)]
PREFILL = [Tiling(rows, block, rows // 16, stages, 4) for rows, block, stages in product((64, 128), (32, 64), (2, 3))]
WORTHWHILE = 0.97  # Of the present plan's time. Less of a gain may be noise.


class Subject(NamedTuple):
    dtype: str
    is_long: bool
    sizes: Sizes
    device: torch.device

    @property
    def key(self) -> tuple[int, str, int, bool]:
        return plans.tuning_key(self.sizes.layout(self.dtype), describe(self.device), self.is_long)


def _use(subject: Subject, tiling: Tiling | None) -> None:
    """None is the plan that the code has."""
    plans.TUNED.clear()
    plans.TUNED.update(_PRESENT | ({subject.key: tiling} if tiling else {}))
    attending.plans.clear()
    plan._lasting.cache_clear()  # It remembers each signature's kernel.


_PRESENT = dict(plans.TUNED)


def adopt(entries: list[list]) -> None:
    """Use the best tilings of an earlier run: `best` in its JSON."""
    plans.TUNED.update({tuple(key): Tiling(*tiling) for key, tiling in entries})


def _check(subject: Subject, tiling: Tiling | None) -> None:
    """Compares it with the reference, which also leaves it compiled in Triton's cache on disk."""
    _use(subject, tiling)
    history = TOY.long_context if subject.sizes == TOY else DECODE_HISTORY
    trial = Trial("triton", subject.device, subject.sizes.layout(subject.dtype), history)
    trial.prefill() if subject.is_long else trial.decode()


@torch.no_grad()
def _timed(subject: Subject, tilings: list[Tiling | None], rounds: int) -> Iterator[Row]:
    """Each tiling's time over the present plan's, which comes first, in each case and overall."""
    sizes, device = subject.sizes, subject.device
    cases = [(sizes.long_context, sizes.long_step, 1)]
    if not subject.is_long:  # Context, step and batch.
        cases = [(sizes.long_context // 16, 1, 1), (sizes.long_context, 1, 1), (sizes.long_context // 2, 1, 8)]
    times: list[dict[str, float]] = [{} for _ in tilings]
    for case in cases[:1] if sizes is TOY else cases:
        scratch_of.cache_clear()  # Graphs use up its tickets.
        layers, runs = sizes.layers(device, *case), {}
        run = layers.quantized(subject.dtype).step
        for index, tiling in enumerate(tilings):
            _use(subject, tiling)
            runs[str(index)] = graphed(run, device)
        for own, timing in zip(times, interleaved(runs, rounds, device).values(), strict=True):
            own["{2}x{0}x{1}".format(*case)] = timing.median / layers.calls
    for tiling, own in zip(tilings, times, strict=True):
        relative = geometric_mean(own.values()) / geometric_mean(times[0].values())
        yield {"tiling": tiling, "ms": own, "relative_time": relative}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dtypes", nargs="+", choices=CODE_TYPES)
    parser.add_argument("--json", type=argparse.FileType("x"), metavar="FILE", help="a new file for all the times")
    parser.add_argument("--toy", action="store_true", help="rehearse on the CPU, with TRITON_INTERPRET=1")
    arguments = parser.parse_args()
    if not (arguments.toy or torch.cuda.is_available()):
        parser.error("this needs a GPU")
    sizes, device = (TOY, torch.device("cpu")) if arguments.toy else (LLAMA, torch.device("cuda", 0))
    os.environ[BACKEND_VARIABLE] = "triton"  # Each tiling has its check here, and must not give way to torch.
    results: dict[str, list] = {"entries": [], "best": [], "plans": []}
    for is_long in (False, True):  # Decoding matters more, so it does not wait for the other kernels to compile.
        tilings = [None, *(PREFILL if is_long else DECODE)][: 2 if arguments.toy else None]
        subjects = [Subject(dtype, is_long, sizes, device) for dtype in arguments.dtypes]
        faults = dict(faults_of(_check, product(subjects, tilings)))
        for subject in subjects:
            failed = {tiling: fault for tiling in tilings if (fault := faults[subject, tiling])}
            rows: list[Row] = [{"tiling": tiling, "fault": fault} for tiling, fault in failed.items()]
            if right := [tiling for tiling in tilings if tiling not in failed]:
                timed = list(_timed(subject, right + _in_two_waves(right), 1 if arguments.toy else 9))
                rows, best = rows + timed, min(timed, key=itemgetter("relative_time"))
                is_better = None in failed or best["relative_time"] <= WORTHWHILE
                results["best"] += [(subject.key, best["tiling"])] if is_better else []
                results["entries"].append(entry := _entry(subject, best, is_better, is_needed=None in failed))
                print(entry, flush=True)
            results["plans"] += [{"dtype": subject.dtype, "is_long": is_long} | row for row in rows]
            if arguments.json:
                Path(arguments.json.name).write_text(json.dumps(results, indent=1) + "\n")


def _in_two_waves(tilings: list[Tiling | None]) -> list[Tiling | None]:
    """These are the same compiled kernels."""
    return [tiling._replace(waves=2) for tiling in tilings if tiling]


def _entry(subject: Subject, best: Row, is_better: bool, is_needed: bool) -> str:
    if is_needed:
        return f"{subject.key}: {best['tiling']},  # The present plan failed its check."
    if not is_better:
        return f"# {subject.key}: the present plan is as fast as any."
    return f"{subject.key}: {best['tiling']},  # {best['relative_time']:.2f} of the present plan's time."


if __name__ == "__main__":
    main()
