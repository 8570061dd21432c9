"""The Fisher kernel for every family, against closed forms, finite differences and quadrature."""

import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats
from support import SAMPLE, encode, fails, load, report, run, save_mixture

from fvcli.backends import Backend
from fvcli.mixture.gaussian import Diagonal, Full, Spherical
from fvcli.mixture.poisson import Poisson

DOUBLE = Backend(double=True)
WEIGHTS, MEANS = np.array([0.35, 0.65]), np.array([[0.0, 1], [1.2, 0.3]])
COVARIANCES = np.array([[[1, 0.6], [0.6, 2]], [[0.5, -0.2], [-0.2, 0.8]]])
MIXTURES = {
    "diag": Diagonal(WEIGHTS, MEANS, COVARIANCES.diagonal(axis1=1, axis2=2)),
    "spherical": Spherical(WEIGHTS, MEANS, np.array([[1.5, 1.5], [0.6, 0.6]])),
    "full": Full(WEIGHTS, MEANS, COVARIANCES),
    "poisson": Poisson(WEIGHTS, MEANS + 2),
}
POINTS = np.array([[0.0, 1], [2, 0], [1, 1], [1, 3], [3, 2]])
LINE = np.linspace(-14, 14, 4001)


def kernel(mixture, points, **options):
    vectors = encode(mixture, list(points[:, None]), DOUBLE, preset="plain", **options)
    return vectors @ vectors.T


def density(name, theta, x):
    """From SciPy, in the parameters that the score is by."""
    weights, means = np.exp(theta[:2]) / np.exp(theta[:2]).sum(), theta[2:6].reshape(2, 2)
    if name == "poisson":
        return sum(
            w * stats.poisson.pmf(x, mean).prod(axis=1) for w, mean in zip(weights, means, strict=True)
        )
    roots = [
        np.array([[s[0], s[1]], [s[1], s[2]]]) if len(s) == 3 else np.eye(2) * s
        for s in theta[6:].reshape(2, -1)
    ]
    return sum(weights[k] * stats.multivariate_normal(means[k], roots[k] @ roots[k]).pdf(x) for k in range(2))


def parameters(name):
    mixture = MIXTURES[name]
    kept = {"diag": [0, 3], "spherical": [0], "full": [0, 1, 3], "poisson": []}[name]
    roots = [linalg.sqrtm(mixture.covariance(k)).ravel()[kept] for k in range(2)]
    return np.concatenate([np.log(WEIGHTS), mixture.means.ravel(), *roots])


@pytest.mark.parametrize("name", MIXTURES)
def test_the_score_is_the_gradient(name):
    expected = oracle.slope(lambda theta: np.log(density(name, theta, POINTS)).sum(), parameters(name))
    assert_allclose(encode(MIXTURES[name], [POINTS], DOUBLE, preset="score")[0], expected, atol=1e-7)


@pytest.mark.parametrize("name", MIXTURES)
def test_the_exact_kernel_matches_quadrature(name):
    axis = np.arange(30.0) if name == "poisson" else np.linspace(-10, 11, 211)
    grid, theta = np.dstack(np.meshgrid(axis, axis)).reshape(-1, 2), parameters(name)
    on_grid, at_points = (
        oracle.slope(lambda t, x=x: np.log(density(name, t, x)), theta) for x in (grid, POINTS)
    )
    information = on_grid * density(name, theta, grid) @ on_grid.T * (axis[1] - axis[0]) ** 2
    expected = at_points.T @ np.linalg.pinv(information, 1e-9) @ at_points
    assert_allclose(kernel(MIXTURES[name], POINTS, information="exact"), expected, rtol=0.02, atol=0.01)


def test_the_information_is_minus_the_expected_hessian():
    axis, theta = np.linspace(-10, 11, 85), parameters("diag")
    grid = np.dstack(np.meshgrid(axis, axis)).reshape(-1, 2)
    mass = density("diag", theta, grid) * (axis[1] - axis[0]) ** 2
    hessian = oracle.slope(
        lambda a: oracle.slope(lambda b: mass @ np.log(density("diag", b, grid)), a, 1e-3), theta, 1e-3
    )
    scores = MIXTURES["diag"].gradient(MIXTURES["diag"].row_scores(grid))
    assert_allclose(scores.T * mass @ scores, -hessian, atol=1e-4)


def test_the_full_vector_uses_the_symmetric_root():
    z = linalg.inv(linalg.sqrtm(COVARIANCES[0])) @ (POINTS[1] - MEANS[0])
    expected = [0, *z, (z[0] ** 2 - 1) / 2**0.5, z[0] * z[1], (z[1] ** 2 - 1) / 2**0.5]
    assert_allclose(
        encode(Full(np.ones(1), MEANS[:1], COVARIANCES[:1]), [POINTS[1:2]], DOUBLE, preset="plain")[0],
        expected,
    )


def test_the_spherical_vector():
    z = (POINTS[1] - MEANS[0]) / 3
    single = Spherical(np.ones(1), MEANS[:1], np.full((1, 2), 9.0))
    assert_allclose(encode(single, [POINTS[1:2]], DOUBLE, preset="plain")[0], [0, *z, (z @ z - 2) / 2])


@pytest.mark.parametrize("name", ["diag", "full"])
def test_the_exact_kernel_ignores_units_and_order(name):
    mixture, units = MIXTURES[name], np.array([1e-5, 300])
    spread = COVARIANCES * np.outer(units, units) if mixture.full else mixture.variances * units**2
    other = type(mixture)(WEIGHTS[::-1], MEANS[::-1] * units, spread[::-1])
    assert_allclose(
        kernel(other, POINTS * units, information="exact"),
        kernel(mixture, POINTS, information="exact"),
        atol=1e-7,
    )


@pytest.mark.parametrize("diagonal", [False, True])
def test_the_empirical_information_whitens_its_reference(diagonal):
    reference = np.random.default_rng(0).normal(size=(400, 2))
    options = {"preset": "plain", "information": "empirical", "reference": [reference], "diagonal": diagonal}
    vectors = encode(MIXTURES["diag"], list(reference[:, None]), DOUBLE, **options)
    second = vectors.T @ vectors / 400
    assert_allclose(second.diagonal() if diagonal else np.linalg.eigvalsh(second)[1:], 1, atol=1e-6)
    assert_allclose(encode(MIXTURES["diag"], [reference[:1]], DOUBLE, **options)[0], vectors[0])


@pytest.mark.parametrize("information", ["closed-form", "exact"])
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_closed_forms_through_the_commands(family, information):
    x = np.array([0.0, 1, 1, 2, 5, 3])
    np.save("x.npy", x[:, None])
    run(f"mle x.npy --family {family} -o model.h5")
    run(
        "kernel x.npy --layout BD -m model.h5 --preset plain --precision double -o k.npy --information",
        information,
    )
    z = (x - 2) / x.std()
    expected = (
        np.outer(z, z) + np.outer(z**2 - 1, z**2 - 1) / 2
        if family == "gaussian"
        else np.outer(x - 2, x - 2) / 2
    )
    assert_allclose(np.load("k.npy"), expected, atol=1e-12)


def test_a_large_information_is_refused_and_its_diagonal_offered(model):
    fails("encode", SAMPLE, "-m", model, "--information exact", saying=["limit is 4096", "--diagonal"])
    fails("encode", SAMPLE, "-m", model, "--information empirical", saying="--reference", status=2)
    run(
        "encode",
        SAMPLE,
        "-m",
        model,
        "--information empirical --diagonal -o v.h5 --reference",
        SAMPLE.with_name("brick.npy"),
    )
    assert np.isfinite(load("v.h5")["vectors"]).all()


def one_dimensional(name, weights, means, variances):
    return save_mixture(
        name, weights=weights, means=np.reshape(means, (-1, 1)), variances=np.reshape(variances, (-1, 1))
    )


def test_divergence_of_two_gaussians():
    found = report("divergence", one_dimensional("a.npz", [1], 0, 1), one_dimensional("b.npz", [1], 1, 4))
    assert found["kl"] == pytest.approx(np.log(2) + 2 / 8 - 0.5)
    assert found["quadratic"] == pytest.approx(1 / 2 + 1, rel=1e-3)
    assert found["method"] == "closed form"


def test_divergence_of_two_poissons():
    for name, values in {"a": [1, 3], "b": [2, 4], "zero": [0, 0]}.items():
        np.save(f"{name}.npy", values)
        run(f"mle {name}.npy --family poisson -o {name}.h5")
    assert report("divergence a.h5 b.h5")["kl"] == pytest.approx(2 * np.log(2 / 3) + 1)
    assert report("divergence a.h5 zero.h5")["kl"] is None


def test_divergence_of_mixtures_matches_quadrature():
    p = 0.3 * stats.norm.pdf(LINE, -1, 1) + 0.7 * stats.norm.pdf(LINE, 2, 0.5)
    found = report(
        "divergence",
        one_dimensional("a.npz", [0.3, 0.7], [-1, 2], [1, 0.25]),
        one_dimensional("b.npz", [1], 0, 4),
    )
    expected = p @ np.log(p / stats.norm.pdf(LINE, 0, 2)) * (LINE[1] - LINE[0])
    assert abs(found["kl"] - expected) < 4 * found["standard_error"] < 0.02
    assert found["quadratic"] is None


def test_divergence_tends_to_the_quadratic_form():
    first, gaps = one_dimensional("a.npz", [0.4, 0.6], [0, 1.5], [1, 0.5]), []
    for t in (0.5, 0.05, 0.005):
        other = one_dimensional("b.npz", [0.4 + t / 3, 0.6 - t / 3], [t, 1.5 - t], [1 + t, 0.5 + 2 * t])
        found = report("divergence", first, other, "--samples 1000000")
        gaps.append(abs(found["kl"] / found["quadratic"] - 1))
    assert gaps[0] > gaps[1] > gaps[2]
    assert gaps[2] < 0.03
