"""The vector options, and the other libraries' vectors."""

import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from skimage.feature import fisher_vector
from sklearn.mixture import GaussianMixture
from support import distance, encode, fails, fit, load, needs, run, save_hdf5

from fvcli.batch import Batch, Rows
from fvcli.encode.encoder import Encoder
from fvcli.encode.options import vector_options
from fvcli.engine.executor import Machine
from fvcli.errors import FvError
from fvcli.mixture.gaussian import Diagonal
from fvcli.mixture.model import Model
from fvcli.mixture.preprocess import Preprocess


def test_the_skimage_preset(mixture, sift):
    gmm = GaussianMixture(24, covariance_type="diag")
    gmm.weights_, gmm.means_, gmm.covariances_ = mixture.arrays().values()
    gmm.precisions_cholesky_ = 1 / mixture.deviations
    expected = fisher_vector(sift[:900].astype(float), gmm, improved=True)
    assert distance(encode(mixture, [sift[:900]], preset="skimage")[0], expected) < 5e-4


@needs("vl")
def test_the_vlfeat_preset(mixture, sift):
    import vlfeat

    # VLFeat drops posteriors under 1e-6, which shows only in components that an item barely touches.
    item = sift[::7]
    assert (
        distance(encode(mixture, [item], preset="vlfeat")[0], vlfeat.fisher(item, **mixture.arrays())) < 5e-4
    )


@needs("vl")
@pytest.mark.parametrize("rows", [3, 900])
def test_the_vlad_preset(mixture, sift, rows):
    import vlfeat

    assert (
        distance(encode(mixture, [sift[:rows]], preset="vlad")[0], vlfeat.vlad(sift[:rows], mixture.means))
        < 1e-5
    )


def test_each_option_overrides_the_preset(mixture, sift):
    plain = oracle.plain(sift[:200], **mixture.arrays())
    found = encode(mixture, [sift[:200]], parts="variances,weights", pool="sum", power=0.7, norm="none")[0]
    chosen = 200 * np.concatenate([plain[:24], plain[24 + 24 * 128 :]])
    assert distance(found, np.sign(chosen) * np.abs(chosen) ** 0.7) < 1e-4


def test_intra_normalisation_weighs_components_alike(mixture, sift):
    weights, means, variances = np.split(encode(mixture, [sift[:200]], norm="intra")[0], [24, 24 + 24 * 128])
    by_component = np.column_stack([weights, means.reshape(24, -1), variances.reshape(24, -1)])
    assert_allclose(np.linalg.norm(by_component, axis=1), 24**-0.5, rtol=1e-5)


def test_root_is_l1_then_a_signed_root():
    rows = np.random.default_rng(0).normal(size=(300, 4))
    model = fit(rows, components=2, root=True)
    rooted = np.sign(rows) * np.sqrt(np.abs(rows) / np.abs(rows).sum(axis=1, keepdims=True))
    assert distance(encode(model, [rows[:9]])[0], encode(model.mixture, [rooted[:9]])[0]) < 1e-5


def test_a_pyramid_on_a_grid(mixture, sift):
    grid = sift[:120].reshape(12, 10, 128)
    cells = [grid, grid[:4], grid[4:8], grid[8:], grid[:, :5], grid[:, 5:]]
    expected = encode(mixture, [cell.reshape(-1, 128) for cell in cells]).ravel() / np.sqrt(6)
    assert distance(encode(mixture, [grid], pyramid="1x1,3x1,1x2")[0], expected) < 5e-4


@pytest.mark.parametrize(
    ("beside", "left"),
    [
        ({"keypoints": "points"}, 50),
        ({"coords": "points"}, 50),
        ({"keypoints": "points", "image_size": [400, 9]}, 100),
    ],
)
def test_a_pyramid_from_points(mixture, model, sift, beside, left):
    points = np.column_stack([np.arange(100) + 20, np.arange(100) % 7])
    save_hdf5(
        "x.h5", {"descriptors": sift[:100]} | {k: points if v == "points" else v for k, v in beside.items()}
    )
    run("encode x.h5 --pyramid 1x2 -m", model)
    expected = encode(mixture, [sift[:left], sift[left:100]]).ravel()
    assert distance(load("x.fv.h5")["vectors"][0], expected / np.linalg.norm(expected)) < 5e-4


def test_a_pyramid_needs_positions(model, sift):
    np.save("x.npy", sift[:10])
    fails("encode x.npy --pyramid 2x2 -m", model, saying=["x.npy", "no positions"])


def test_positions_are_part_of_the_model():
    maps = np.random.default_rng(0).normal(size=(6, 3, 4, 8))
    np.save("maps.npy", maps)
    run("fit-gmm maps.npy --layout BDHW -k 2 --positions")
    run("encode maps.npy --layout BDHW -m maps.gmm.h5")
    y, x = (np.mgrid[:4, :8] + 0.5) / [[[4]], [[8]]] - 0.5
    rows, stored = np.vstack([maps[2], [x, y]]).reshape(5, -1).T, load("maps.gmm.h5")
    mixture = Diagonal(stored["weights"], stored["means"], stored["variances"])
    assert distance(load("maps.fv.h5")["vectors"][2], encode(mixture, [rows])[0]) < 1e-4


def test_weights_from_a_dataset_a_file_and_a_column(mixture, model, sift):
    weights = np.arange(40) % 3
    save_hdf5("a.h5", {"features": sift[:40], "attention": weights[:, None]})
    np.save("b.npy", sift[:40])
    np.savetxt("w.txt", weights)
    np.savetxt("c.csv", np.column_stack([weights, sift[:40]]), delimiter=",")
    for given in ("a.h5 --weights attention", "b.npy --weights w.txt", "c.csv --weights 0"):
        run(f"encode {given} -o out.npy -m", model)
        assert distance(np.load("out.npy"), encode(mixture, [sift[:40].repeat(weights, 0)])) < 5e-4
    np.save("w.npy", -weights)
    fails("encode b.npy --weights w.npy -m", model, saying="the weight of row 1 is -1")


def test_the_mean_preset_is_the_weighted_mean_of_the_rows_as_read(backend, mixture, sift):
    model = Model(mixture, Preprocess(root=True), constant=(3,))
    items = [sift[:50], sift[:0], sift[50:10_000]]
    weights = [np.linspace(0, 3, len(item)) for item in items]
    means = encode(model, items, backend, weights, preset="mean")
    assert not means[1].any()
    for place in (0, 2):
        assert_allclose(means[place], np.average(items[place], axis=0, weights=weights[place]), rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"preset": "skimage"}, {"preset": "vlad"}])
def test_a_batch_in_memory_gets_the_bytes_of_a_file(mixture, sift, options):
    model = Model(mixture, Preprocess(root=True))
    items = [sift[:50], sift[:0], sift[50:9000], sift[9000:9001], sift[:0]]
    encoder = Encoder.of(model, vector_options(**options), Machine())
    found = encoder.encode_batch(Batch.of([Rows(item) for item in items]))
    assert_array_equal(found, encode(model, items, **options))
    with pytest.raises(FvError, match=r"item 'b'.*not finite"):
        encoder.encode_batch(Batch.of([Rows(sift[:2] * 1.0), Rows(sift[:2] * np.nan)]), ["a", "b"])
