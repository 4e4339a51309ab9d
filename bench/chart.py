"""Draws a run's times as an SVG bar chart."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bench.timing import Result

COLOURS = {"Wingmate": "#0072b2", "DuckDB": "#e69f00", "ClickHouse": "#999999"}


def draw(path: Path, title: str, results: Sequence[Result]) -> None:
    names = list(results[0].timings)
    # Queries differ a hundredfold in time, so each is scaled to its slowest engine.
    slowest = [max(result.timings[name].median_ms for result in results) for name in names]
    thickness = 0.8 / len(results)

    figure = Figure(figsize=(8, 1.2 + 0.2 * len(names) * len(results)), layout="constrained")
    axes = figure.subplots()
    for n, result in enumerate(results):
        times = [result.timings[name].median_ms for name in names]
        bars = axes.barh(
            [row - 0.4 + (n + 0.5) * thickness for row in range(len(names))],
            [time / limit for time, limit in zip(times, slowest, strict=True)],
            height=thickness,
            color=COLOURS[result.engine],
            label=result.engine,
        )
        axes.bar_label(bars, [f"{time:.1f} ms" for time in times], padding=3, fontsize=8)
    axes.set_yticks(range(len(names)), names)
    axes.set(xticks=[], xlim=(0, 1.12), ylim=(len(names) - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.set_title(f"{title} (shorter is faster)")
    figure.legend(loc="outside lower center", ncols=len(results), frameon=False)

    # Plain text, fixed ids and no date keep the file small and its diffs readable.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "wingmate"}):
        figure.savefig(path, format="svg", metadata={"Date": None})
