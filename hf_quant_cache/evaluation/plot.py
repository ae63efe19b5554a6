"""Draw a report. The figure is built without pyplot, so it needs no display and leaves no global state."""

import io
from collections.abc import Sequence

import numpy as np

from ..texts.tables import printable
from .result import Result

try:
    from matplotlib import colormaps
    from matplotlib.axes import Axes
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
except ImportError as error:
    raise ImportError("Plots need matplotlib: pip install 'hf-quant-cache[plot]'") from error

_MARKERS = "osD^vP*X"


class _NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        """Notebooks show a plain figure only once pyplot has been used."""
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def draw(results: Sequence[Result]) -> Figure:
    clipping = [result for result in results if result.clipped]
    figure = _NotebookFigure(figsize=(9, 3.6 + 2 * len(clipping)), layout="constrained")
    panels = figure.subfigures(1 + len(clipping), squeeze=False, height_ratios=[3.6] + [2] * len(clipping))[:, 0]
    _draw_divergence(panels[0].subplots(), results)
    shares = [share for result in clipping for row in result.clipped_keys + result.clipped_values for share in row]
    for panel, result in zip(panels[1:], clipping, strict=True):
        panel.suptitle(f"Clipping: {printable(result.name)}", parse_math=False)
        colours = LogNorm(min(filter(None, shares)) / 2, max(shares))  # The same for every map.
        axes = panel.subplots(1, 2)
        _draw_clipping(axes, result, colours)
        panel.colorbar(axes[0].images[0], ax=axes, label="share clipped")
    return figure


def _draw_divergence(axes: Axes, results: Sequence[Result]) -> None:
    points = [
        axes.errorbar(result.bits_per_value, result.kl, result.kl_standard_error, fmt=_MARKERS[i % len(_MARKERS)])
        for i, result in enumerate(results)
    ]
    if results and all(result.kl > 0 for result in results):
        axes.set_yscale("log")
        axes.yaxis.set(major_locator=LogLocator(subs=(1, 3), numticks=99), minor_formatter=NullFormatter())
    axes.yaxis.set_major_formatter("{x:.2e}")
    axes.set(xlabel="bits per cached value, scales included", ylabel="KL from the baseline (nats)")
    axes.margins(0.2)
    axes.grid(alpha=0.3, which="both")
    names = [printable(result.name) for result in results]
    for label in axes.legend(points, names, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False).get_texts():
        label.set_parse_math(False)


def _draw_clipping(both_axes: list[Axes], result: Result, colours: LogNorm) -> None:
    sides = (("keys", result.clipped_keys), ("values", result.clipped_values))
    for axes, (side, layers) in zip(both_axes, sides, strict=True):
        grid = np.zeros((max(map(len, layers)), len(layers)))  # [heads, layers]
        for layer, row in enumerate(layers):
            grid[: len(row), layer] = row
        # A log scale has no place for zero, so heads that never clip take the colour for missing data.
        axes.imshow(grid, norm=colours, cmap=colormaps["YlOrRd"].with_extremes(bad="0.95"), aspect="auto")
        axes.set(title=side, xlabel="layer", ylabel="head")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
