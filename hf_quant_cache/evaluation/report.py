"""The outcome of an evaluation, as numbers, a table, JSON and a plot."""

import json
import math
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from ..texts.tables import table
from .result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BASELINE = "baseline"
FORMAT_VERSION = 1


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table. `report[name]` and `report[index]` give one config's `Result`."""

    tokens: int  # How many tokens were predicted.
    baseline: Result
    results: tuple[Result, ...]

    def __getitem__(self, key: str | int) -> Result:
        if isinstance(key, int):
            return self.results[key]
        return {result.name: result for result in (self.baseline, *self.results)}[key]

    def __repr__(self) -> str:
        header = ("Cache", "Bytes/token", "Perplexity", "KL (nats)", "± s.e.", "Top-1", "Clipped")
        rows = [
            (
                result.name,
                f"{result.bytes_per_token:,}",
                f"{result.perplexity:.3f}",
                f"{result.kl:.2e}",
                f"{result.kl_standard_error:.2e}",
                f"{result.top1_agreement:.2%}",
                f"{result.clipped:.4%}",
            )
            for result in (self.baseline, *self.results)
        ]
        return f"{table(header, rows)}\n{self.tokens:,} tokens predicted"

    def to_json(self) -> str:
        """Strict JSON: a figure that is not finite becomes null."""
        return json.dumps({"format_version": FORMAT_VERSION} | asdict(self, dict_factory=_finite_or_none), indent=2)

    def plot(self) -> "Figure":
        """KL against bits per value, and a map of clipping for each config that clips. Needs matplotlib."""
        from .plot import draw

        return draw(self.results)


def _finite_or_none(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in fields}
