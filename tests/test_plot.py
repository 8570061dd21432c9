import re
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread
from numpy.testing import assert_allclose
from support import SAMPLE, run, save_mixture, save_packed

from fvcli.commands.plot import draw
from fvcli.containers.files import Files
from fvcli.inputs.opening import InputOptions


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_an_estimate_over_its_histogram(family):
    np.save("x.npy", np.random.default_rng(0).poisson(4, (200, 2)))
    run(f"mle x.npy --family {family} -o model.h5")
    run("plot model.h5 --data x.npy -o x.png")
    assert imread("x.png").std() > 0.05
    x, y = draw(Files(), "model.h5", None, InputOptions()).axes[0].lines[0].get_data()
    assert y.sum() * (x[1] - x[0]) == pytest.approx(1, abs=0.01)


def test_ellipses_lie_at_two_deviations(model):
    save_mixture("m.npz", weights=[1], means=[[3, 4]], variances=[[1, 9]])
    (ellipse,) = draw(Files(), "m.npz", None, InputOptions()).axes[2].patches
    assert_allclose([*ellipse.center, ellipse.width, ellipse.height, ellipse.angle % 180], [3, 4, 4, 12, 0])
    run("plot", model, "--data", SAMPLE, "-o x.pdf")
    assert Path("x.pdf").read_bytes().startswith(b"%PDF")


def test_a_large_kernel_is_ordered_by_label_and_reduced():
    classes = np.arange(1500) % 2
    np.save("x.npy", np.eye(2)[classes])
    np.savetxt("y.txt", classes, "%d")
    run("kernel x.npy --labels y.txt")
    image = draw(Files(), "x.kernel.h5", None, InputOptions()).axes[0].images[0].get_array()
    assert_allclose(image, np.kron(np.eye(2), np.ones((250, 250))))


def test_labels_stay_text_and_pictures_repeat(model, sift):
    save_packed("x.h5", np.split(sift[:40], 4), labels=[r"$\nonsense$", "<script>", "_hidden", "b"])
    run("encode x.h5 -m", model)
    run("plot x.fv.h5 -o a.svg")
    run("plot x.fv.h5 -o b.svg")
    picture = Path("a.svg").read_text()
    assert picture == Path("b.svg").read_text()
    assert "<script>" not in picture
    assert {r"$\nonsense$", "_hidden"} <= set(re.findall(r"<!-- (.*) -->", picture))
