"""Find the language model's layers among a checkpoint's tensor names."""

import re
from collections import defaultdict
from collections.abc import Iterable

# Towers, draft heads and cross-attention have attention modules too, but write nothing to the decoder's cache.
_ELSEWHERE = re.compile(r"vision|visual|audio|speech|image|encoder|perceiver|resampler|projector|talker|mtp|cross_?att")


def attention_modules(names: Iterable[str], member: str) -> dict[int, str]:
    """For each layer, the path of the module that holds a tensor whose name ends in the pattern `member`."""
    pattern = re.compile(
        rf"(?P<module>(?P<stack>(?:[^.]+\.)*?)(?P<layer>\d{{1,6}})(?:\.[^.]+)*?)(?<!_proj)\.(?:{member})"
    )
    ending = re.compile(rf"\.(?:{member})$")  # A cheap first pass: large models have 100,000 names.
    stacks: dict[str, dict[int, str]] = defaultdict(dict)
    for name in filter(ending.search, names):
        if not (match := pattern.fullmatch(name)) or _ELSEWHERE.search(match["module"]):
            continue
        if stacks[match["stack"]].setdefault(int(match["layer"]), match["module"]) != match["module"]:
            raise ValueError(f"`{name}` belongs to a second attention module in one layer, which is not supported.")
    if len(stacks) > 1:
        raise ValueError(f"Cannot tell which of these is the language model: {', '.join(sorted(stacks))}")
    return next(iter(stacks.values()), {})
