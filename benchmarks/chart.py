"""The chart on the benchmarks page."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure


def draw(speedups: dict[str, float], path: Path) -> None:
    figure = Figure((8, 0.9 + 0.34 * len(speedups)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(speedups), list(speedups.values()), height=0.65)
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("times as fast as the fastest peer (the line)")
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fvcli"}):
        figure.savefig(path, metadata={"Date": None})
