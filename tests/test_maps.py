"""plot of the table from assign."""

from pathlib import Path

import numpy as np
import pytest
from drawing import drawn, legend_of
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from support import fails, run, save_hdf5, save_mixture, save_packed

from fvcli.plots.squares import Squares
from fvcli.plots.style import colours

CORNERS = np.array([[100, 100], [300, 100], [500, 100], [100, 300], [300, 300]])


@pytest.fixture
def slides():
    """Two slides of five patches. In the first, the one at the top right belongs to component 1."""
    save_mixture("m.npz", weights=[0.9, 0.1], means=[[0, 0], [10, 10]], variances=np.ones((2, 2)))
    first = np.zeros((5, 2))
    first[2] = 10
    named = {"names": ["=a", "b"], "labels": [r"$\tumour$", "normal"]}
    save_packed("x.h5", [first, np.zeros((5, 2))], coords=np.tile(CORNERS, (2, 1)), **named)
    run("encode x.h5 -m m.npz -o v.h5")
    run("fit-classifier v.h5 -C 10 -o c.h5")


@pytest.mark.parametrize("file", ["rows.h5", "rows.csv", "rows.tsv"])
def test_each_patch_is_drawn_where_it_lies(slides, file):
    run("assign x.h5 -m m.npz --classifier c.h5 -o", file)
    fails("plot", file, "-o x.png", saying=["one item", "'=a', 'b'"])
    figure = drawn(file, select=("=a",))
    (heat,), (components,) = (axes.images for axes in figure.axes[:2])
    assert_allclose(components.get_extent(), [0, 600, 400, 0])
    paint = components.get_array()
    assert_array_equal(paint[..., 3], [[1, 1, 1], [1, 1, 0]])
    assert_allclose(paint[0], colours(np.array([0, 0, 1])))
    assert legend_of(figure) == ["component 0", "component 1"]
    redness = heat.get_array()[0, :, 0] - heat.get_array()[0, :, 2]
    assert redness[2] > max(redness[0], 0.3)


def test_an_image_covers_the_positions(slides):
    run("assign x.h5 --select =a -m m.npz --classifier c.h5 -o rows.h5")
    Image.new("L", (60, 40)).save("thumbnail.png")
    fails("plot rows.h5 --image thumbnail.png -o x.png", saying=["500 x 300", "--image-size"])
    fails("plot rows.h5 --image thumbnail.png --image-size 600x400 -o thumbnail.png", saying="inputs")
    run("plot rows.h5 --image thumbnail.png --image-size 600x400 -o x.svg")
    assert r"Contributions to $\tumour$" in Path("x.svg").read_text()
    figure = drawn("rows.h5", image="thumbnail.png", image_size=(600, 400))
    assert [list(axes.images[0].get_extent()) for axes in figure.axes[:3]] == [[0, 600, 400, 0]] * 3

    save_hdf5("sized.h5", {"descriptors": np.zeros((5, 2)), "keypoints": CORNERS, "image_size": [900, 600]})
    run("assign sized.h5 -m m.npz -o rows.h5")
    assert list(drawn("rows.h5", image="thumbnail.png").axes[0].images[0].get_extent()) == [0, 900, 600, 0]


def test_a_few_of_many_components_get_a_colour_each():
    Path("rows.csv").write_text(
        "name,row,component,posterior,log_likelihood,x,y\na,0,3,1,0,0,0\na,1,23,1,0,1,0\n"
    )
    figure = drawn("rows.csv")
    assert legend_of(figure) == ["component 3", "component 23"]
    swatches = [patch.get_facecolor() for patch in figure.legends[0].get_patches()]
    assert swatches[0] != swatches[1]
    assert_allclose(figure.axes[0].images[0].get_array()[0], swatches)


def test_what_has_no_map_is_refused(slides):
    np.save("bare.npy", np.zeros((3, 2)))
    run("assign bare.npy -m m.npz -o rows.csv")
    fails("plot rows.csv -o x.png", saying="no positions")
    Path("rows.csv").write_text(Path("rows.csv").read_text() + "bare,3\n")
    fails("plot rows.csv -o x.png", saying="4 numbers")


def test_squares_follow_the_finest_lattice():
    fine = np.array([(x, y) for x in range(10) for y in range(10)]) * (4.1, 3)
    squares = Squares.around(np.concatenate([fine, fine[fine.max(axis=1) < 20] * 1.26 + 1]).astype("f4"))
    assert squares.shape == (10, 10)
    assert squares.filled.all()
    assert Squares.around(np.ones((3, 2))).commonest(np.array([5, 2, 5])).tolist() == [[5]]
    assert Squares.around(np.array([[0, 0], [1, 0], [1e12, 0]])).shape == (1, 1001)


@pytest.mark.parametrize("file", ["rows.h5", "rows.csv"])
def test_the_least_likely_row_gets_the_strongest_colour(slides, file):
    run("assign x.h5 --select =a -m m.npz -o", file)
    brightness = drawn(file, value="log_likelihood").axes[0].images[0].get_array()[..., :3].sum(axis=2)
    assert brightness[0, 2] < brightness[0, 0] - 1
    run("plot", file, "--value log_likelihood -o x.png")
    fails("plot", file, "--value contribution -o x.png", saying="has no contribution")
