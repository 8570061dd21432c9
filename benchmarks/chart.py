"""The chart on the benchmarks page."""

from matplotlib import rc_context
from matplotlib.figure import Figure


def draw(speedups: dict[str, tuple[float, float]], path: str) -> None:
    figure = Figure((8, 0.9 + 0.34 * len(speedups)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(
        axes.barh(list(speedups), [ratio for ratio, _ in speedups.values()], 0.65),
        fmt="%.1f",
        label_type="center",
        color="white",
    )
    aims = {title: aim for title, (_, aim) in speedups.items() if aim}
    axes.scatter(list(aims.values()), list(aims), marker="|", s=220, color="black")
    axes.invert_yaxis()
    axes.set_xlabel("times as fast as the faster peer; a black mark is the aim")
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)
