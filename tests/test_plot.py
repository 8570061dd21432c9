"""The pictures of models, vectors and kernels. Those of assignments are in test_maps.py."""

import re
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from drawing import drawn, legend_of
from matplotlib.image import imread
from numpy.testing import assert_allclose
from support import SAMPLE, fails, run, save_mixture, save_packed

from fvcli.plots.style import colours


def save_flowers():
    """Two classes that differ in the last two columns. One row bears the other class's label."""
    classes = np.arange(60) // 30
    values = np.random.default_rng(0).normal(size=(60, 3)) * (50, 1, 1) + np.outer(classes, (0, 30, 30))
    classes[0] = 1
    lines = [f"{a},{b},{c},{('data', 'rose')[k]}" for (a, b, c), k in zip(values, classes, strict=True)]
    Path("x.csv").write_text("\n".join(["age,$width$,height,kind", *lines]))
    return values, classes


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_an_estimate_over_its_histogram(family):
    np.save("x.npy", np.random.default_rng(0).poisson(4, (200, 2)))
    run(f"mle x.npy --family {family} -o model.h5")
    run("plot model.h5 --data x.npy -o x.png")
    assert imread("x.png").std() > 0.05
    figure = drawn("model.h5", data=("x.npy",))
    x, y = figure.axes[0].lines[0].get_data()
    assert np.diff(x) @ y[:-1] == pytest.approx(1, abs=0.01)
    assert legend_of(figure) == ["model", "data"]


def test_axes_are_named_and_points_have_their_class():
    values, classes = save_flowers()
    run("mle x.csv --label-column kind -o model.h5")
    figure = drawn("model.h5", data=("x.csv",), label_column="kind")
    *histograms, plane = figure.axes
    assert [axes.get_xlabel() for axes in histograms] == ["age", "$width$", "height"]
    assert legend_of(figure) == ["data", "rose", "their sum", "data"]
    assert (plane.get_xlabel(), plane.get_ylabel()) == ("$width$", "height")
    assert_allclose(plane.collections[0].get_offsets(), values[:, 1:], rtol=1e-6)
    assert_allclose(plane.collections[0].get_facecolors(), colours(classes))


def test_points_have_the_colour_of_their_ellipse():
    save_mixture("m.npz", weights=[0.3, 0.7], means=[[0, 0], [9, 9]], variances=np.ones((2, 2)))
    np.save("x.npy", [[9.0, 8], [1, 0], [8, 8]])
    figure = drawn("m.npz", data=("x.npy",))
    plane = figure.axes[-1]
    edges = np.array([ellipse.get_edgecolor() for ellipse in plane.patches])
    assert_allclose(plane.collections[0].get_facecolors()[:, :3], edges[[1, 0, 1], :3])
    assert legend_of(figure) == ["component 0", "component 1"]


def test_projected_columns_do_not_take_the_tables_names():
    save_flowers()
    run("fit-gmm x.csv --columns age,height -k 2 --pca 1 -o model.h5")
    assert drawn("model.h5").axes[-1].get_xlabel() == "principal axis 1"


def test_ellipses_lie_at_two_deviations(model):
    save_mixture("m.npz", weights=[1], means=[[3, 4]], variances=[[1, 9]])
    (ellipse,) = drawn("m.npz").axes[-1].patches
    assert_allclose([*ellipse.center, ellipse.width, ellipse.height, ellipse.angle % 180], [3, 4, 4, 12, 0])
    run("plot", model, "--data", SAMPLE, "-o x.pdf")
    assert Path("x.pdf").read_bytes().startswith(b"%PDF")


def test_a_large_kernel_is_ordered_by_label_and_reduced():
    classes = np.arange(1500) % 2
    np.save("x.npy", np.eye(2)[classes])
    np.savetxt("y.txt", classes, "%d")
    run("kernel x.npy --labels y.txt")
    assert_allclose(
        drawn("x.kernel.h5").axes[0].images[0].get_array(), np.kron(np.eye(2), np.ones((250, 250)))
    )
    fails("plot x.kernel.h5 --select x/0 -o x.png", saying="--select does not apply", status=2)


def test_labels_stay_text_and_pictures_repeat(model, sift, monkeypatch):
    monkeypatch.setitem(matplotlib.rcParams, "text.usetex", True)  # as a user's matplotlibrc may
    save_packed("x.h5", np.split(sift[:40], 4), labels=[r"$\nonsense$", "<script>", "_hidden", "草"])
    run("encode x.h5 -m", model)
    run("kernel x.fv.h5")
    for file in ("x.fv.h5", "x.kernel.h5"):
        assert "font lacks" in run("plot", file, "-o a.svg").stderr
        picture = Path("a.svg").read_text()
        assert "<script>" not in picture
        assert {r"$\nonsense$", "_hidden"} <= set(re.findall(r"<!-- (.*) -->", picture))
    run("plot x.kernel.h5 -o b.svg")
    assert picture == Path("b.svg").read_text()
